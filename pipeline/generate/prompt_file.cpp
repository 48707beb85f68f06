#include "pipeline/generate/prompt_file.h"

#include "base/elements.h"
#include "base/errors.h"
#include "io/catalog.h"
#include "io/conversion.h"

namespace troupe::pipeline {
namespace {

std::vector<TokenId> unpadded(std::span<const TokenId> ids, std::span<const double> mask) {
  if (const auto odd = std::ranges::find_if(mask, [](double x) { return x != 0 && x != 1; });
      odd != mask.end())
    refuse("its attention_mask holds {}, but a padding mask has only 0 and 1", *odd);
  const auto first = std::ranges::find(mask, 1);
  const auto end = std::find(first, mask.end(), 0);
  if (std::find(end, mask.end(), 1) != mask.end())
    refuse("its attention_mask has a gap, and padding may only be at the ends");
  return {ids.begin() + (first - mask.begin()), ids.begin() + (end - mask.begin())};
}

}  // namespace

PromptFile::PromptFile(const Dataset& dataset) {
  const std::string ids = "input_ids";
  const std::string mask = "attention_mask";
  const io::Catalog catalog = io::open_data(dataset.files, {&ids, 1}, {&mask, 1});
  const auto find = [&](const std::string& name) {
    return dataset.tensors.contains(name) ? io::stored(dataset.tensors.at(name).to_host()) : catalog.at(name);
  };
  ids_ = io::converted(find(ids), ElementType::int64);
  if (ids_.type.shape.size() != 2)
    refuse("input_ids must have the shape [rows, tokens], but {} has {}", ids_.origin,
           to_string(ids_.type.shape));
  if (!dataset.tensors.contains(mask) && !catalog.contains(mask)) return;
  mask_ = io::converted(find(mask), ElementType::float64);
  if (mask_->type.shape != ids_.type.shape) {
    refuse("the attention_mask has the shape {}, but input_ids has {}", to_string(mask_->type.shape),
           to_string(ids_.type.shape));
  }
}

void PromptFile::for_each(const std::function<void(std::int64_t, std::vector<TokenId>)>& visit) const {
  constexpr std::int64_t block_rows = 256;
  for (std::int64_t first = 0; first < count(); first += block_rows) {
    const std::int64_t rows = std::min(block_rows, count() - first);
    const Tensor ids = io::load_rows(ids_, first, rows);
    const Tensor mask = mask_ ? io::load_rows(*mask_, first, rows) : Tensor{};
    for (std::int64_t row = 0; row < rows; ++row) {
      const std::span<const TokenId> all = ids.rows(row, 1).values<TokenId>();
      try {
        visit(first + row, mask_ ? unpadded(all, mask.rows(row, 1).values<double>())
                                 : std::vector(all.begin(), all.end()));
      } catch (const Refusal& refusal) {
        refuse("row {}: {}", first + row, refusal.what());
      }
    }
  }
}

}  // namespace troupe::pipeline
