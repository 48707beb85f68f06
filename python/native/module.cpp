#include <spdlog/sinks/base_sink.h>
#include <spdlog/spdlog.h>

#include "bindings.h"

namespace troupe::python {
namespace {

class LoggingSink final : public spdlog::sinks::base_sink<spdlog::details::null_mutex> {
  void sink_it_(const spdlog::details::log_msg& message) override {
    const nb::gil_scoped_acquire gil;
    try {
      nb::module_::import_("logging").attr("getLogger")("troupe").attr(
          message.level < spdlog::level::warn ? "info" : "warning")(
          "%s", text_of({message.payload.data(), message.payload.size()}));
    } catch (nb::python_error& error) {
      error.discard_as_unraisable("troupe's logging");
    }
  }

  void flush_() override {}
};

template <class Kind>
bool is_a(const Error& error) {
  return dynamic_cast<const Kind*>(&error) != nullptr;
}

const char* class_of(const Error& error) {
  return is_a<DoesNotFit>(error)         ? "DoesNotFit"
         : is_a<Refusal>(error)          ? "Refusal"
         : is_a<DeviceLost>(error)       ? "DeviceLost"
         : is_a<QueueFull>(error)        ? "QueueFull"
         : is_a<DeadlineExceeded>(error) ? "DeadlineExceeded"
         : is_a<Cancelled>(error)        ? "Cancelled"
         : is_a<StageError>(error)       ? "StageError"
                                         : "Error";
}

/// What a stage in Python has raised, if that is behind the error.
nb::object cause_of(const Error& error) try {
  std::rethrow_if_nested(error);
  return nb::none();
} catch (const nb::python_error& raised) {
  return nb::borrow(raised.value());
} catch (...) {
  return nb::none();
}

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) try {
  std::rethrow_exception(thrown);
} catch (const Error& error) {
  const nb::object raised =
      nb::module_::import_("troupe.errors").attr(class_of(error))(text_of(error.what()));
  if (const nb::object cause = cause_of(error); !cause.is_none()) raised.attr("__cause__") = cause;
  PyErr_SetObject(raised.type().ptr(), raised.ptr());
}

}  // namespace

void bind_errors_and_logging(nb::module_& module) {
  nb::register_exception_translator(translate_error);
  spdlog::register_logger(std::make_shared<spdlog::logger>("troupe", std::make_shared<LoggingSink>()));
  module.def("stop_logging", [] { spdlog::drop("troupe"); });
}

}  // namespace troupe::python

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param): the macro's own signature.
  using namespace troupe::python;
  nb::set_leak_warnings(false);  // A traceback that is kept until the end holds objects too.
  bind_errors_and_logging(module);
  bind_events(module);
  bind_model(module);
  bind_inference(module);
  bind_training(module);
  bind_planning(module);
}
