#pragma once

#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "troupe/tensor.h"

namespace troupe::cli {

/// A text as a sequence of numbered words.
class Corpus {
 public:
  explicit Corpus(std::string_view text);

  std::int64_t length() const { return std::ssize(tokens_); }
  std::int64_t vocabulary() const { return std::ssize(words_); }

  /// Throws Refusal for a word that the corpus lacks.
  std::vector<std::int64_t> encode(std::string_view text) const;
  const std::string& word(std::int64_t token) const { return words_.at(token); }

  /// "tokens" from random places, and as "labels" the word that follows each.
  Tensors draw_batch(std::int64_t rows, std::int64_t context, std::mt19937_64& random) const;

 private:
  std::vector<std::string> words_;  ///< Sorted.
  std::vector<std::int64_t> tokens_;
};

}  // namespace troupe::cli
