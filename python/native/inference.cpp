#include "arrays.h"
#include "events.h"
#include "options.h"
#include "results.h"

namespace troupe::python {
namespace {

using SharedEvents = std::shared_ptr<Events>;

template <class Job>
nb::class_<Owner<Job>> bind_job(nb::module_& module, const char* name) {
  return nb::class_<Owner<Job>>(module, name)
      .def("close", [](const Owner<Job>& job) { job.call(&Job::close); })
      .def("set_devices",
           [](const Owner<Job>& job, nb::handle list) { job.call(&Job::set_devices, devices_of(list)); })
      .def("statistics", [](const Owner<Job>& job) { return result_of(job.call(&Job::statistics)); });
}

void open_pipeline(Owner<Pipeline>* place, nb::handle source, const nb::dict& given) {
  PipelineOptions options;
  const Model model = read_for_inference(source, given, options);
  new (place) Owner<Pipeline>{model, options};
}

void post_request(const Owner<Pipeline>& pipeline, Events& events, std::int64_t request,
                  const std::stop_source& stop, const nb::dict& inputs, std::optional<double> seconds,
                  const std::string& tag) {
  RequestOptions options{.cancellation = stop.get_token(), .tag = tag};
  if (seconds) {
    const std::chrono::duration<double> allowed{std::clamp(*seconds, 0.0, 1e9)};
    options.deadline =
        std::chrono::steady_clock::now() + std::chrono::duration_cast<std::chrono::nanoseconds>(allowed);
  }
  pipeline.call(&Pipeline::post, tensors_of(inputs),
                Events::on_end<Tensors>(events.shared_from_this(), request, arrays_of), std::move(options));
}

void open_generator(Owner<Generator>* place, nb::handle source, const nb::dict& given) {
  PipelineOptions options;
  GeneratorOptions limits;
  const Model model = read_for_inference(source, given, options, limits);
  new (place) Owner<Generator>{model, options, limits};
}

void submit_prompt(const Owner<Generator>& generator, Events& events, std::int64_t request,
                   const std::stop_source& stop, const std::vector<TokenId>& prompt, const nb::dict& given,
                   bool streams) {
  GenerationOptions options{.cancellation = stop.get_token()};
  Keywords keywords{given};
  keywords.read(options);
  keywords.finish();
  const SharedEvents shared = events.shared_from_this();
  const Generator::TokenCallback on_token = [=](const Token& token) {
    shared->push({request, false, [token] { return result_of(token); }});
  };
  const auto convert = [](const Generation& generation) { return result_of(generation); };
  generator.call([&](Generator& own) {
    own.submit(prompt, options, streams ? on_token : nullptr,
               Events::on_end<Generation>(shared, request, convert));
  });
}

}  // namespace

void bind_inference(nb::module_& module) {
  const nb::arg given;
  bind_job<Pipeline>(module, "Pipeline")
      .def("__init__", open_pipeline)
      .def("prepare", [](const Owner<Pipeline>& pipeline,
                         const nb::dict& example) { pipeline.call(&Pipeline::prepare, tensors_of(example)); })
      .def("post", post_request, given, given, given, given, nb::arg().none(), given);
  bind_job<Generator>(module, "Generator")
      .def("__init__", open_generator)
      .def("submit", submit_prompt)
      .def_prop_ro("max_context",
                   [](const Owner<Generator>& generator) { return generator.call(&Generator::max_context); })
      .def_prop_ro("vocabulary_size", [](const Owner<Generator>& generator) {
        return generator.call(&Generator::vocabulary_size);
      });
}

}  // namespace troupe::python
