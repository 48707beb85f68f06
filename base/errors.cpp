#include "base/errors.h"

namespace troupe {

void broken(std::string_view invariant, std::source_location where) {
  const std::string_view file = where.file_name();
  fail("internal error at {}:{}: expected that {}", file.substr(file.rfind('/') + 1), where.line(),
       invariant);
}

std::string message_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& exception) {
    return exception.what();
  } catch (...) {
    return "unknown exception";
  }
}

bool is_device_lost(const std::exception_ptr& error) try {
  if (error) std::rethrow_exception(error);
  return false;
} catch (const DeviceLost&) {
  return true;
} catch (...) {
  return false;
}

std::exception_ptr with_context(const std::exception_ptr& error, std::string_view context) {
  const std::string message = fmt::format("{}: {}", context, message_of(error));
  try {
    std::rethrow_exception(error);
  } catch (const DoesNotFit& refusal) {
    return std::make_exception_ptr(DoesNotFit(message, refusal.devices()));
  } catch (const DeviceLost&) {
    return std::make_exception_ptr(DeviceLost(message));
  } catch (const Refusal&) {
    return std::make_exception_ptr(Refusal(message));
  } catch (const Cancelled&) {
    return std::make_exception_ptr(Cancelled(message));
  } catch (...) {
    return std::make_exception_ptr(Error(message));
  }
}

}  // namespace troupe
