#include "demo/corpus.h"

#include <iterator>
#include <sstream>

#include "troupe/text.h"
#include "values.h"

namespace troupe::cli {
namespace {

std::vector<std::string> words_in(std::string_view text) {
  std::istringstream stream{std::string{text}};
  return {std::istream_iterator<std::string>{stream}, {}};
}

}  // namespace

Corpus::Corpus(std::string_view text) : words_(words_in(text)) {
  std::ranges::sort(words_);
  words_.erase(std::unique(words_.begin(), words_.end()), words_.end());
  tokens_ = encode(text);
}

std::vector<std::int64_t> Corpus::encode(std::string_view text) const {
  std::vector<std::int64_t> tokens;
  for (const std::string& word : words_in(text)) {
    const auto found = std::ranges::equal_range(words_, word);
    if (found.empty()) reject("the text does not have the word {}", quote(word));
    tokens.push_back(found.begin() - words_.begin());
  }
  return tokens;
}

Tensors Corpus::draw_batch(std::int64_t rows, std::int64_t context, std::mt19937_64& random) const {
  std::vector<std::int64_t> tokens;
  std::vector<std::int64_t> labels;
  for (std::int64_t row = 0; row < rows; ++row) {
    const auto start = tokens_.begin() + static_cast<std::int64_t>(random() % (length() - context));
    tokens.insert(tokens.end(), start, start + context);
    labels.insert(labels.end(), start + 1, start + context + 1);
  }
  return {{"tokens", Tensor::of({rows, context}, tokens)}, {"labels", Tensor::of({rows, context}, labels)}};
}

}  // namespace troupe::cli
