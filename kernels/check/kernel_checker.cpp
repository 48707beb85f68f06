#include "kernels/check/kernel_checker.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <new>

#include "base/copy_bytes.h"
#include "base/errors.h"
#include "kernels/check.h"
#include "kernels/host/loops.h"
#include "kernels/portable/plan.h"
#include "memory/cuda/fast_paths.h"
#include "memory/cuda/replay.h"
#include "memory/host_backend.h"

namespace troupe::kernels::check {
namespace {

/// Fills the guards, and the output and workspace before a launch. It reads as NaN in every floating type.
constexpr std::byte unwritten{0xff};
constexpr std::int32_t fault_tag = 77;

struct Region {
  std::size_t offset = 0;
  std::size_t size = 0;
};

/// All the memory of one launch, with guard bytes between its parts.
class GuardedMemory {
 public:
  /// If `is_shifted`, inputs start one element past an aligned address.
  GuardedMemory(const Case& given, Bytes workspace, bool is_shifted) : given_(given) {
    for (std::size_t i = 0; i < given.inputs.size(); ++i) {
      const Sample& input = given.inputs[i];
      const bool shifts = is_shifted && given.overwritten != i;
      inputs_.push_back(add(input.storage.size(), shifts ? byte_width(input.operand.element) : 0));
    }
    output_ = given.overwritten ? inputs_[*given.overwritten] : add(given.call.output.bytes().count(), 0);
    workspace_ = add(workspace.count(), 0);
    bytes_.assign(add(0, 0).offset, unwritten);
    for (std::size_t i = 0; i < inputs_.size(); ++i)
      copy_bytes(given.inputs[i].storage, std::span{bytes_}.subspan(inputs_[i].offset));
    if (given.weight) copy_bytes(given.weight->storage, std::span{bytes_}.subspan(output_.offset));
  }

  /// Without a stream, launches on the calling thread.
  void run(const Kernel& kernel, memory::Backend& backend, memory::Stream* stream, bool as_graph = false) {
    const memory::Allocation memory = backend.allocate(Bytes{bytes_.size()});
    const memory::Allocation staging = backend.allocate_staging(Bytes{sizeof(Fault)});
    std::byte* base = memory.get();
    backend.upload({base, bytes_.size()}, [&](std::size_t offset, std::span<std::byte> part) {
      std::copy_n(&bytes_[offset], part.size(), part.begin());
    });
    std::vector<std::byte*> inputs;
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      const Sample& input = given_.inputs[i];
      inputs.push_back(base + inputs_[i].offset + input.first * byte_width(input.operand.element));
    }
    const Arguments arguments{inputs, base + output_.offset, base + workspace_.offset,
                              new (staging.get()) Fault, fault_tag};
    if (stream == nullptr) {
      kernel.launch(arguments);
    } else if (as_graph) {
      const memory::Stream::Task replay = memory::cuda::capture(*stream, [&] { kernel.launch(arguments); });
      replay();
      stream->synchronize();
    } else {
      stream->submit([&] { kernel.launch(arguments); });
      stream->synchronize();
    }
    fault_ = *arguments.fault;
    backend.download({base, bytes_.size()}, [&](std::size_t offset, std::span<const std::byte> part) {
      copy_bytes(part, std::span{bytes_}.subspan(offset));
    });
  }

  std::span<const std::byte> input(std::size_t i) const { return view(inputs_[i]); }
  std::span<const std::byte> output() const { return view(output_); }
  const Fault& fault() const { return fault_; }

  bool are_guards_whole() const {
    return std::ranges::all_of(guards_, [&](Region guard) {
      return std::ranges::all_of(view(guard), [](std::byte byte) { return byte == unwritten; });
    });
  }

 private:
  std::span<const std::byte> view(Region region) const {
    return {bytes_.data() + region.offset, region.size};
  }

  Region add(std::size_t size, std::size_t shift) {
    const std::size_t offset = memory::aligned(Bytes{end_ + memory::alignment}).count() + shift;
    guards_.push_back({end_, offset - end_});
    end_ = offset + size;
    return {offset, size};
  }

  const Case& given_;
  std::size_t end_ = 0;
  std::vector<Region> inputs_;
  std::vector<Region> guards_;
  Region output_;
  Region workspace_;
  std::vector<std::byte> bytes_;
  Fault fault_;
};

double relative_tolerance(ElementType element) {
  switch (element) {
    case ElementType::float64: return 1e-13;
    case ElementType::float32: return 4e-6;
    case ElementType::float16: return 0x1p-10;
    default: return 0x1p-7;
  }
}

void compare(std::string_view what, std::span<const std::byte> actual, std::span<const std::byte> expected,
             ElementType element, std::optional<double> noise) {
  const std::size_t width = byte_width(element);
  for (std::size_t i = 0; i * width < expected.size(); ++i) {
    if (std::memcmp(&actual[i * width], &expected[i * width], width) == 0) continue;
    const double value = value_at(&actual[i * width], element, 0);
    const double wanted = value_at(&expected[i * width], element, 0);
    const double allowed =
        noise && std::isfinite(wanted) ? relative_tolerance(element) * (std::abs(wanted) + *noise) : 0;
    const bool agrees =
        std::isnan(wanted) ? std::isnan(value) : value == wanted || std::abs(value - wanted) <= allowed;
    if (!agrees || !is_floating(element))
      fail("element {} of {} is {}, but should be {}", i, what, value, wanted);
  }
}

void check_result(const Case& given, const GuardedMemory& actual, const GuardedMemory& expected) {
  if (!actual.are_guards_whole()) fail("it wrote outside its output and workspace");
  const std::size_t split = given.float32_from.value_or(expected.output().size());
  compare("the output", actual.output(), expected.output().first(split), given.call.output.element,
          given.noise);
  compare("the statistics", actual.output().subspan(split), expected.output().subspan(split),
          ElementType::float32, given.noise);
  for (std::size_t i = 0; i < given.inputs.size(); ++i) {
    if (given.overwritten == i) continue;
    compare(fmt::format("input {}", i), actual.input(i), expected.input(i), given.inputs[i].operand.element,
            given.weight ? given.noise : std::nullopt);
  }
  const auto describe = [](const Fault& fault) {
    return fault.raised == 0 ? "no fault"
                             : fmt::format("index {} of {} with tag {}", fault.index, fault.size, fault.tag);
  };
  if (describe(actual.fault()) != describe(expected.fault())) {
    fail("it reported {}, but should report {}", describe(actual.fault()), describe(expected.fault()));
  }
}

Call with_alignment_promised(const Case& given) {
  Call call = given.call;
  for (std::size_t i = 0; i < call.inputs.size(); ++i) {
    Operand& input = call.inputs[i];
    input.is_aligned = given.inputs[i].first * byte_width(input.element) % vector_alignment == 0;
  }
  return call;
}

}  // namespace

std::string examine(const Case& given, memory::Backend& backend, memory::Stream& stream,
                    Library& library) try {
  memory::HostBackend host{Device{}};
  GuardedMemory expected(given, portable::workspace_bytes(given.call), false);
  expected.run(*host::prepare_loops(given.call, host::Threads{1}, portable::Width::narrow), host, nullptr);

  const Bytes workspace = workspace_bytes(backend.device(), given.call);
  const std::unique_ptr<Kernel> kernel = library.prepare(given.call);
  GuardedMemory aligned(given, workspace, false);
  aligned.run(*kernel, backend, &stream);
  check_result(given, aligned, expected);

  GuardedMemory shifted(given, workspace, true);
  shifted.run(*kernel, backend, &stream);
  check_result(given, shifted, expected);
  if (!std::ranges::equal(shifted.output(), aligned.output()))
    fail("its output depends on its inputs' addresses");

  // A GPU chooses other algorithms for inputs that are known to be aligned, as most in a pipeline are.
  if (backend.device().kind == DeviceKind::cuda) {
    const Call promising = with_alignment_promised(given);
    GuardedMemory promised(given, workspace_bytes(backend.device(), promising), false);
    GuardedMemory replayed = promised;
    const std::unique_ptr<Kernel> fast = library.prepare(promising);
    promised.run(*fast, backend, &stream);
    check_result(given, promised, expected);
    if (!memory::cuda::uses_fast_paths() || given.call.output.bytes() == Bytes{}) return {};
    replayed.run(*fast, backend, &stream, /*as_graph=*/true);
    check_result(given, replayed, expected);
    if (!std::ranges::equal(replayed.output(), promised.output())) fail("a CUDA graph changes its output");
  }
  return {};
} catch (const std::exception& error) {
  return error.what();
}

}  // namespace troupe::kernels::check

namespace troupe::kernels {

std::vector<CheckOutcome> check_kernels(memory::Backend& backend, std::uint64_t seed) {
  const std::unique_ptr<memory::Stream> stream = backend.make_stream("check");
  const std::unique_ptr<Library> library = open_library(backend, *stream);
  std::vector<CheckOutcome> outcomes;
  for (const check::Case& given : check::make_cases(seed)) {
    outcomes.push_back({given.name, check::examine(given, backend, *stream, *library)});
  }
  return outcomes;
}

}  // namespace troupe::kernels
