#pragma once

#include "graph/inspect.h"
#include "splitting/chains.h"

namespace troupe::pipeline {

inline Value row_numbers(Scope in) { return reshape(iota(in.builder, in.rows), {in.rows, 1, 1}); }
inline Value over_time(Value x) { return reshape(swap_axes(x, 0, 1), {-1, 4}); }

/// These treat a row alike in any batch, though many are lowered in another way for a single row.
inline const std::vector<Layer> harmless_layers{
    {"softmax", [](Scope, Value x) { return softmax(x, 1); }},
    {"flatten", [](Scope in, Value x) { return reshape(softmax(reshape(x, {in.rows, -1}), 1), x.shape()); }},
    {"attention", [](Scope, Value x) { return matmul(softmax(matmul(x, swap_axes(x, 1, 2)), -1), x); }},
    {"shared keys",
     [](Scope in, Value x) {
       return reshape(matmul(reshape(x, {in.rows, 2, 2, 4}), unsqueeze(x, 1)), x.shape());
     }},
    {"stack of one", [](Scope in, Value x) { return matmul(x, unsqueeze(in["weight"], 0)); }},
    {"class token",
     [](Scope in, Value x) {
       return concat({broadcast_to(slice(in["weight"], 0, 0, 1), {in.rows, 1, 4}), slice(x, 1, 0, 3)}, 1);
     }},
    {"time steps",
     [](Scope in, Value x) {
       const Value later = slice(over_time(x), 0, in.rows, 3 * in.rows);
       return swap_axes(reshape(pad(later, scalar_like(x, 0), {4 * in.rows, 4}, {in.rows, 0}), {4, -1, 4}), 0,
                        1);
     }},
    {"own row", [](Scope in, Value x) { return gather(x, iota(in.builder, in.rows), 0); }},
    {"own step",
     [](Scope in, Value x) {
       return x + gather(over_time(x), squeeze(row_numbers(in) + 2 * in.rows, 2), 0);
     }},
    {"chosen step",
     [](Scope in, Value x) {
       return gather(reshape(x, {-1, 4}), squeeze(row_numbers(in) * 4 + in["classes"], 2), 0);
     }},
    {"dropout", [](Scope in, Value x) {
       return select(less(random_uniform(in.builder, x.shape(), in.rows), 0.25), scalar_like(x, 0), x);
     }}};

/// These mix rows, or read how many there are. Some go wrong only for certain numbers of them.
inline const std::vector<Layer> hazardous_layers{
    {"batch size", [](Scope in, Value x) { return x / in.rows; }},
    {"row number", [](Scope in, Value x) { return x + cast(row_numbers(in), x.element()); }},
    {"sum of row numbers",
     [](Scope in, Value x) { return x * cast(total(row_numbers(in)) + 1, x.element()); }},
    {"shift by batch size", [](Scope in, Value x) { return slice(concat({x, x}, 2), 2, in.rows % 4, 4); }},
    {"traced view", [](Scope, Value x) { return reshape(softmax(reshape(x, {4, -1}), 1), x.shape()); }},
    {"squeeze",
     [](Scope, Value x) {
       return reshape(softmax(reshape(x, graph::without_unit_axes(x.shape())), 1), x.shape());
     }},
    {"branch", [](Scope in, Value x) { return in.rows > 2 ? exp(x) : x; }},
    {"centring", [](Scope, Value x) { return x - mean(x, {0}); }},
    {"running sum", [](Scope, Value x) { return scan(Reduction::sum, x, 0); }},
    {"reversal", [](Scope, Value x) { return flip(x, 0); }},
    {"view for a transpose", [](Scope, Value x) { return reshape(swap_axes(x, 0, 1), x.shape()); }}};

inline Value picked(Scope in, Value x) { return -gather_elements(softmax(x, 2, true), in["classes"], 2); }

/// Sums over rows, with divisors that the data alone decides.
inline const std::vector<Layer> separable_losses{
    {"sum", [](Scope, Value x) { return total(x * x); }},
    {"mean", [](Scope, Value x) { return average(x * x); }},
    {"for each row", [](Scope, Value x) { return sum(x * x, {1, 2}); }},
    {"mean of means", [](Scope, Value x) { return average(mean(x * x, {0})); }},
    {"over batch size", [](Scope in, Value x) { return total(x * x / in.rows); }},
    {"masked", [](Scope in, Value x) { return total(picked(in, x) * in["mask"]) / total(in["mask"]); }},
    {"clamped", [](Scope in, Value x) { return total(x * in["mask"] / maximum(total(in["mask"]), 1)); }},
    {"guarded",
     [](Scope in, Value x) {
       return select(less(0, total(in["mask"])), total(x * in["mask"]) / (total(in["mask"]) + 0.1),
                     scalar_like(x, 0));
     }},
    {"weighted",
     [](Scope in, Value x) {
       const Value weights = gather(in["class weights"], in["classes"], 0) * in["mask"];
       return total(picked(in, x) * weights) / total(weights);
     }},
    {"several", [](Scope in, Value x) {
       return 1 - average(x) * 0.5 + total(x * in["mask"]) / total(in["mask"]) + average(in["x"] * in["x"]) +
              0.1 * sqrt(total(in["weight"] * in["weight"]));
     }}};

inline const std::vector<Layer> inseparable_losses{
    {"root", [](Scope, Value x) { return sqrt(average(x * x)); }},
    {"dice", [](Scope in,
                Value x) { return 1 - 2 * total(x * x * in["mask"]) / (total(x * x) + total(in["mask"])); }},
    {"learned divisor", [](Scope, Value x) { return total(x) / total(exp(x)); }},
    {"worst", [](Scope, Value x) { return reduce(Reduction::maximum, x, all_axes(x)); }},
    {"contrastive", [](Scope in, Value x) {
       const Value scores =
           matmul(reshape(x, {in.rows, -1}), swap_axes(reshape(in["x"], {in.rows, -1}), 0, 1));
       return -average(gather_elements(softmax(scores, 1, true), squeeze(row_numbers(in), 2), 1));
     }}};

}  // namespace troupe::pipeline
