#pragma once

#include <memory>
#include <type_traits>
#include <utility>

#include "kernels/portable/plan.h"

// `prepare` gives every primitive to any device that has a Launcher:
//
//   struct Launcher {
//     // How many threads the device runs at once.
//     std::int64_t breadth() const;
//     // Calls item(index) for each index below `count`, in any order. `count` is positive.
//     template <class Item> void map(std::int64_t count, const Item& item) const;
//     // Calls row(team, index) likewise, on every member of a team. `length` is the number of values in a
//     // row, which may be 0; the team's size must depend on nothing else.
//     template <class Row> void rows(std::int64_t count, std::int64_t length, const Row& row) const;
//   };
//
// Launches run in the order made. Items and rows are trivially copyable, and under 1 KiB. All the members of
// a team make the same calls, and share each call's indices among them, an index always to the same member:
//
//   struct Team {
//     // Gives every member the same fold of item(0) to item(count - 1), in an order that `count` decides.
//     // `join` is commutative and associative but for rounding. A Value is up to 8 plain words.
//     Value fold(std::int64_t count, Value identity, Item item, Join join) const;
//     // Calls item(index) once for each index below `count`.
//     void each(std::int64_t count, Item item) const;
//     // Waits for the other members, whose stores so far can then be read.
//     void synchronize() const;
//   };
namespace troupe::kernels::portable {

template <class Work, class T, int Size = 1>
struct Items {
  Work work;
  Buffers buffers;

  TROUPE_HOST_DEVICE void operator()(std::int64_t index) const {
    if constexpr (Size == 1) {
      work.template item<T>(buffers, index);
    } else {
      work.template item<T, Size>(buffers, index);
    }
  }
};

template <class Work, class T, int Size = 1>
struct Rows {
  Work work;
  Buffers buffers;

  template <class Team>
  TROUPE_HOST_DEVICE void operator()(const Team& team, std::int64_t index) const {
    if constexpr (Size == 1) {
      work.template row<T>(team, buffers, index);
    } else {
      work.template row<T, Size>(team, buffers, index);
    }
  }
};

template <class Launcher>
class PortableKernel final : public Kernel {
 public:
  PortableKernel(Launcher launcher, const Call& call, Width width)
      : launcher_(std::move(launcher)), steps_(plan(call, launcher_.breadth(), width)) {}

  void launch(const Arguments& arguments) const override {
    for (const Step& step : steps_) {
      const Buffers buffers = step.bind(arguments);
      if (step.is_idle_in_place && buffers.inputs[0] == buffers.output) continue;
      std::visit([&](const auto& work) { this->choose_type(work, step, buffers); }, step.work);
    }
  }

 private:
  template <class Work>
  void choose_type(const Work& work, const Step& step, const Buffers& buffers) const {
    if constexpr (requires { Work::widens; }) {
      if (step.is_wide) return run<float, octet_size>(work, step, buffers);
    }
    if constexpr (Work::types == Types::all) {
      if (step.element == ElementType::uint64) return run<std::uint64_t>(work, step, buffers);
      if (!is_floating(step.element)) return run<std::int64_t>(work, step, buffers);
    }
    if constexpr (Work::types >= Types::floating) {
      if (step.element == ElementType::float64) return run<double>(work, step, buffers);
    }
    run<float>(work, step, buffers);
  }

  template <class T, int Size = 1, class Work>
  void run(const Work& work, const Step& step, const Buffers& buffers) const {
    static_assert(std::is_trivially_copyable_v<Work> && sizeof(Work) + sizeof(Buffers) < 1024);
    if constexpr (Work::form == Form::items) {
      launcher_.map(step.count, Items<Work, T, Size>{work, buffers});
    } else {
      launcher_.rows(step.count, step.row_length, Rows<Work, T, Size>{work, buffers});
    }
  }

  Launcher launcher_;
  std::vector<Step> steps_;
};

/// The kernel needs `portable::workspace_bytes(call)` of workspace.
template <class Launcher>
std::unique_ptr<Kernel> prepare(Launcher launcher, const Call& call, Width width) {
  return std::make_unique<PortableKernel<Launcher>>(std::move(launcher), call, width);
}

}  // namespace troupe::kernels::portable
