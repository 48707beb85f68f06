#pragma once

#include <array>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "kernels/pages.h"
#include "troupe/generation_options.h"

namespace troupe::pipeline {

/// A page has the same number in every attention.
using PageId = std::int32_t;

/// Hands out pages, and keeps full ones that nobody uses as a prefix cache, until their room is needed.
///
/// Each stage takes the micro-batches in their order. So a page can be shared as soon as the one that fills
/// it has been formed, and given out again while the last one that reads it is still on its way.
class PagePool {
 public:
  /// Stands for all the tokens of a sequence up to the end of some page. 0 stands for none.
  using Prefix = std::uint64_t;

  struct Hit {
    PageId page = 0;
    Prefix prefix = 0;
  };

  /// It takes a page that was never used only while it caches no more than `idle_max`.
  PagePool(std::int64_t count, std::int64_t idle_max) : count_(count), idle_max_(idle_max) {}

  std::int64_t count() const { return count_; }
  std::int64_t in_use() const { return touched() - std::ssize(free_) - std::ssize(idle_); }
  std::int64_t available() const { return count_ - in_use(); }

  /// No page from this one on has ever held anything.
  std::int64_t touched() const { return std::ssize(pages_); }

  /// One must be available.
  PageId take();

  /// The page that holds these tokens after that prefix, if any does. The caller shares it from now on.
  std::optional<Hit> share(Prefix before, std::span<const TokenId> tokens);

  /// Lets others find a page that is full. Gives the prefix that ends with it.
  Prefix publish(PageId page, Prefix before, std::span<const TokenId> tokens);

  /// Of a sequence's pages, the later are the first to be forgotten.
  void release(std::span<const PageId> pages);

  /// Those that go must not be in use.
  void resize(std::int64_t count, std::int64_t idle_max);

 private:
  /// The tokens themselves, and no hash of them, so that no two prompts can be mistaken for each other.
  using Key = std::pair<Prefix, std::array<TokenId, kernels::page_tokens>>;
  using Index = std::map<Key, Hit>;

  struct Page {
    int users = 0;
    std::optional<Index::iterator> entry;
    std::list<PageId>::iterator idle_place;  ///< If it has an entry and no users.
  };

  static Key key_of(Prefix before, std::span<const TokenId> tokens);
  void forget(PageId page);

  std::int64_t count_;
  std::int64_t idle_max_;
  std::vector<Page> pages_;
  std::set<PageId> free_;
  std::list<PageId> idle_;  ///< Cached, the least recently used first.
  Index index_;
  Prefix last_prefix_ = 0;
};

}  // namespace troupe::pipeline
