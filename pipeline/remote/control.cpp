#include "pipeline/remote/control.h"

#include <boost/pfr/core.hpp>
#include <cereal/archives/binary.hpp>
#include <cereal/types/chrono.hpp>
#include <cereal/types/map.hpp>
#include <cereal/types/optional.hpp>
#include <cereal/types/set.hpp>
#include <cereal/types/string.hpp>
#include <cereal/types/utility.hpp>
#include <cereal/types/variant.hpp>
#include <cereal/types/vector.hpp>

#include "io/checksum.h"

namespace cereal {

template <class Archive, class T>
  requires std::is_aggregate_v<T> || std::same_as<T, troupe::Bytes> ||
           std::same_as<T, troupe::memory::Footprint>
void serialize(Archive& archive, T& value) {
  if constexpr (std::is_trivially_copyable_v<T>) {
    archive(binary_data(&value, sizeof value));
  } else {
    boost::pfr::for_each_field(value, [&](auto& field) { archive(field); });
  }
}

template <class Archive, class Signature>
void serialize(Archive& /*archive*/, std::function<Signature>& /*function*/) {}

template <class Archive, class T>
void serialize(Archive& /*archive*/, std::shared_ptr<T>& /*pointer*/) {}

template <class Archive>
void serialize(Archive& archive, troupe::Tensor& tensor) {
  troupe::TensorType type = tensor.type();
  archive(type);
  if constexpr (Archive::is_loading::value) tensor = troupe::Tensor{type};
  archive(binary_data(tensor.bytes().data(), tensor.bytes().size()));
}

}  // namespace cereal

namespace troupe::pipeline::control {
namespace {

std::string_view text_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace

Failure Failure::of(const std::exception_ptr& error) try {
  std::rethrow_exception(error);
} catch (const Refusal& refusal) {
  return {Kind::refusal, refusal.what()};
} catch (const Cancelled& cancelled) {
  return {Kind::cancelled, cancelled.what()};
} catch (const DeviceLost& lost) {
  return {Kind::device_lost, lost.what()};
} catch (const StageError& thrown) {
  return {Kind::stage_error, thrown.what()};
} catch (...) {
  return {Kind::error, message_of(error)};
}

std::exception_ptr Failure::error() const try {
  throw Error{message};  // For a StageError it stands in for what the stage threw, which cannot travel.
} catch (const Error&) {
  switch (kind) {
    case Kind::refusal: return std::make_exception_ptr(Refusal{message});
    case Kind::cancelled: return std::make_exception_ptr(Cancelled{message});
    case Kind::device_lost: return std::make_exception_ptr(DeviceLost{message});
    case Kind::stage_error: return std::make_exception_ptr(StageError{message});
    default: return std::current_exception();
  }
}

std::string encode(const Message& message) {
  std::ostringstream stream;
  cereal::BinaryOutputArchive{stream}(message.body, message.rpc, message.sent_at);
  return std::move(stream).str();
}

Message decode(const std::string& bytes) try {
  std::istringstream stream{bytes};
  Message message;
  cereal::BinaryInputArchive{stream}(message.body, message.rpc, message.sent_at);
  return message;
} catch (const std::exception&) {
  return {Note::leave};
}

std::uint32_t checksum_of(const SharedProgram& program) {
  std::vector<std::int64_t> numbers;
  const auto add = [&](auto... values) { (numbers.push_back(static_cast<std::int64_t>(values)), ...); };
  for (const Block& block : program->blocks) add(block.stage, block.size.count());
  for (const auto& [stage, key, type] : program->state)
    add(stage, key.kind, key.parameter, type.bytes().count());
  for (const Task& task : program->tasks) {
    add(task.stage, task.instructions.size(), io::checksum_of(text_of(task.literals)));
    for (const Instruction& instruction : task.instructions)
      add(instruction.call.primitive.index(), instruction.output.index, instruction.output.offset);
  }
  for (const Transfer& transfer : program->transfers) {
    for (const Transfer::Piece& piece : transfer.pieces) add(transfer.from, transfer.to, piece.size.count());
  }
  return io::checksum_of(text_of(std::as_bytes(std::span{numbers})));
}

}  // namespace troupe::pipeline::control
