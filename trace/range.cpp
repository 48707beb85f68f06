#include "trace/range.h"

#include <pthread.h>
#include <unistd.h>

#ifdef TROUPE_NVTX
#include <nvtx3/nvToolsExt.h>
#endif

#include <array>

#include "troupe/nvtx.h"

namespace troupe::trace {
namespace {

/// The stage and micro-batch of the range that is open on this thread, for a user's ranges within it.
thread_local struct {
  int depth = 0;
  int stage = -1;
  std::int64_t micro_batch = 0;
} enclosing;

#ifdef TROUPE_NVTX

nvtxDomainHandle_t domain() {
  static const nvtxDomainHandle_t handle = nvtxDomainCreateA("troupe");
  return handle;
}

nvtxEventAttributes_t attributes_of(const Label& label) {
  constexpr std::array<std::uint32_t, 15> colours{0xff4c8fe0, 0xff2fa874, 0xffe8b23a, 0xff1f8a8a, 0xffee6677,
                                                  0xffaa3377, 0xff9b6fd6, 0xff8a6d52, 0xffbbbbbb, 0xff9fb8d0,
                                                  0xff5c6670, 0xffd9480f, 0xff66ccee, 0xffe07b39, 0xff3fb6a8};
  nvtxEventAttributes_t attributes{};
  attributes.version = NVTX_VERSION;
  attributes.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  attributes.category = label.stage + 1;  // 0 means none
  attributes.colorType = NVTX_COLOR_ARGB;
  attributes.color = colours.at(static_cast<std::size_t>(label.activity));
  attributes.payloadType = NVTX_PAYLOAD_TYPE_INT64;
  attributes.payload.llValue = label.micro_batch;
  attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
  attributes.message.ascii = label.name.c_str();
  return attributes;
}

void push(const Label& label) {
  const nvtxEventAttributes_t attributes = attributes_of(label);
  nvtxDomainRangePushEx(domain(), &attributes);
}

void pop() { nvtxDomainRangePop(domain()); }

void mark(const Label& label) {
  const nvtxEventAttributes_t attributes = attributes_of(label);
  nvtxDomainMarkEx(domain(), &attributes);
}

#else

void push(const Label& /*label*/) {}
void pop() {}
void mark(const Label& /*label*/) {}

#endif

Label label_for_user(const std::string& name) {
  return enclosing.depth > 0 ? Label{name, Activity::user, enclosing.stage, enclosing.micro_batch}
                             : Label{name, Activity::user};
}

}  // namespace

Range::Range(const Label& label) {
  enclosing = {enclosing.depth + 1, label.stage, label.micro_batch};
  push(label);
}

Range::~Range() {
  pop();
  --enclosing.depth;
}

#ifdef TROUPE_NVTX

bool is_attached() { return domain() != nullptr; }

Lifetime::Lifetime(const Label& label) {
  const nvtxEventAttributes_t attributes = attributes_of(label);
  identity_ = nvtxDomainRangeStartEx(domain(), &attributes);
}

Lifetime::Lifetime(const char* trigger) {
  nvtxEventAttributes_t attributes = attributes_of({.activity = Activity::job});
  attributes.messageType = NVTX_MESSAGE_TYPE_REGISTERED;
  attributes.message.registered = nvtxDomainRegisterStringA(domain(), trigger);
  identity_ = nvtxDomainRangeStartEx(domain(), &attributes);
}

Lifetime::~Lifetime() { nvtxDomainRangeEnd(domain(), identity_); }

void name_stage(int stage, const std::string& name) {
  nvtxDomainNameCategoryA(domain(), stage + 1, name.c_str());
}

#else

bool is_attached() { return false; }
Lifetime::Lifetime(const Label& /*label*/) {}
Lifetime::Lifetime(const char* /*trigger*/) {}
Lifetime::~Lifetime() = default;
void name_stage(int /*stage*/, const std::string& /*name*/) {}

#endif

void name_thread(const std::string& name) {
  constexpr std::size_t kernel_name_max = 15;
  pthread_setname_np(pthread_self(), name.substr(0, kernel_name_max).c_str());
#ifdef TROUPE_NVTX
  domain();  // NVTX sets itself up on its first call, which two threads must not make at once.
  nvtxNameOsThreadA(gettid(), name.c_str());
#endif
}

}  // namespace troupe::trace

namespace troupe::nvtx {

Range::Range(const std::string& name) {
  if (trace::is_attached()) trace::push(trace::label_for_user(name));
}

Range::~Range() {
  if (trace::is_attached()) trace::pop();
}

void mark(const std::string& name) {
  if (trace::is_attached()) trace::mark(trace::label_for_user(name));
}

}  // namespace troupe::nvtx
