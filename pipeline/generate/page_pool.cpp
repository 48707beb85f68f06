#include "pipeline/generate/page_pool.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/errors.h"

namespace troupe::pipeline {

PageId PagePool::take() {
  ensure(available() > 0, "a page is taken only if one is available");
  if (free_.empty() && touched() < count_ && std::ssize(idle_) <= idle_max_) {
    free_.insert(static_cast<PageId>(pages_.size()));
    pages_.emplace_back();
  }
  if (free_.empty()) forget(idle_.front());
  // The lowest, so that a smaller pool seldom costs a sequence its pages.
  const PageId page = free_.extract(free_.begin()).value();
  pages_[page].users = 1;
  return page;
}

std::optional<PagePool::Hit> PagePool::share(Prefix before, std::span<const TokenId> tokens) {
  const auto found = index_.find(key_of(before, tokens));
  if (found == index_.end()) return std::nullopt;
  Page& page = pages_[found->second.page];
  if (page.users++ == 0) idle_.erase(page.idle_place);
  return found->second;
}

PagePool::Prefix PagePool::publish(PageId page, Prefix before, std::span<const TokenId> tokens) {
  const auto [entry, is_new] = index_.try_emplace(key_of(before, tokens), Hit{page, ++last_prefix_});
  if (is_new) pages_[page].entry = entry;
  return entry->second.prefix;
}

void PagePool::release(std::span<const PageId> pages) {
  for (const PageId id : pages | std::views::reverse) {
    Page& page = pages_[id];
    if (--page.users > 0) continue;
    if (page.entry) {
      page.idle_place = idle_.insert(idle_.end(), id);
    } else {
      free_.insert(id);
    }
  }
}

void PagePool::resize(std::int64_t count, std::int64_t idle_max) {
  count_ = count;
  idle_max_ = idle_max;
  for (; touched() > count; pages_.pop_back()) {
    const auto last = static_cast<PageId>(touched() - 1);
    ensure(pages_[last].users == 0, "the pages that go are not in use");
    if (pages_[last].entry) forget(last);
    free_.erase(last);
  }
}

PagePool::Key PagePool::key_of(Prefix before, std::span<const TokenId> tokens) {
  Key key{before, {}};
  std::ranges::copy(tokens.first(key.second.size()), key.second.begin());
  return key;
}

void PagePool::forget(PageId page) {
  index_.erase(*std::exchange(pages_[page].entry, std::nullopt));
  idle_.erase(pages_[page].idle_place);
  free_.insert(page);
}

}  // namespace troupe::pipeline
