// Serves single sentences of many lengths, for lengths.py.
//   lengths_bench MODEL SENTENCES.npz DEVICES THREADS CALLERS REPLICAS
// It prints the seconds for all sentences with no shape compiled but the first, and a sum of the outputs. Two
// more lines have the latencies of one length beside other lengths, new and then known.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <iostream>
#include <numeric>
#include <set>
#include <thread>

#include "troupe/troupe.h"

namespace {

using namespace troupe;

std::vector<Tensors> load_sentences(const std::string& file) {
  const Tensors data = load_tensors(file);
  std::vector<Tensors> sentences;
  for (std::int64_t row = 0; const std::int64_t length : data.at("lengths").values<std::int64_t>()) {
    const std::span ids = data.at("input_ids").rows(row++, 1).values<std::int64_t>().first(length);
    const Shape shape{1, length};
    sentences.push_back({{"input_ids", Tensor::of(shape, std::vector(ids.begin(), ids.end()))},
                         {"attention_mask", Tensor::of(shape, std::vector<std::int64_t>(length, 1))},
                         {"token_type_ids", Tensor::of(shape, std::vector<std::int64_t>(length, 0))}});
  }
  return sentences;
}

/// Each caller waits for an answer before it takes the next sentence.
double serve(Pipeline& pipeline, const std::vector<Tensors>& sentences, int caller_count,
             std::vector<double>& firsts) {
  const auto start = std::chrono::steady_clock::now();
  std::atomic<std::size_t> next = 0;
  std::vector<std::jthread> callers(caller_count);
  for (std::jthread& caller : callers) {
    caller = std::jthread{[&] {
      for (std::size_t index = next++; index < sentences.size(); index = next++)
        firsts[index] = pipeline.submit(sentences[index]).get().begin()->second.values<float>().front();
    }};
  }
  callers.clear();
  return std::chrono::duration<double>{std::chrono::steady_clock::now() - start}.count();
}

/// One caller repeats a sentence for as long as another takes to go through the `others`.
void print_latencies(Pipeline& pipeline, const Tensors& repeated, const std::vector<Tensors>& others) {
  const std::jthread caller{[&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      const auto start = std::chrono::steady_clock::now();
      pipeline.submit(repeated).get();
      std::cout << std::chrono::duration<double>{std::chrono::steady_clock::now() - start}.count() << ' ';
    }
    std::cout << '\n';
  }};
  for (const Tensors& sentence : others) pipeline.submit(sentence).get();
}

/// The first of each length, in their order.
std::vector<Tensors> distinct_lengths(std::vector<Tensors> sentences) {
  std::set<Shape> seen;
  std::erase_if(sentences,
                [&](const Tensors& one) { return !seen.insert(one.at("input_ids").shape()).second; });
  return sentences;
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 7)
    return std::cerr << "usage: lengths_bench MODEL SENTENCES.npz DEVICES THREADS CALLERS REPLICAS\n", 2;
  const std::vector<Tensors> sentences = load_sentences(arguments[2]);
  const PipelineOptions options{.devices = parse_devices(arguments[3]),
                                .threads = std::stoi(arguments[4]),
                                .replicas = std::stoi(arguments[6])};
  Pipeline pipeline{arguments[1], options};
  pipeline.prepare(sentences.at(0));
  std::vector<double> firsts(sentences.size());
  std::cout << serve(pipeline, sentences, std::stoi(arguments[5]), firsts) << ' ';
  std::cout << std::reduce(firsts.begin(), firsts.end()) << '\n';

  pipeline = Pipeline{arguments[1], options};
  pipeline.prepare(sentences.at(0));
  for (int round = 0; round < 2; ++round)
    print_latencies(pipeline, sentences.at(0), distinct_lengths(sentences));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
