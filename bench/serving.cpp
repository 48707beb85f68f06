// Serves requests without a pause, for compare.py.
//   serving_bench MODEL INPUTS.npz DEVICES THREADS ROWS REPLICAS
// Each request has ROWS rows of the inputs. For each number that it reads, it prints the seconds that so many
// requests took, with others in flight both before and behind them.

#include <chrono>
#include <deque>
#include <iostream>
#include <string>

#include "io/catalog.h"
#include "troupe/pipeline.h"

namespace {

using namespace troupe;
using Clock = std::chrono::steady_clock;

std::vector<Tensors> load_requests(const std::string& file, std::int64_t rows) {
  const io::Catalog catalog = io::open_tensors(file);
  std::vector<Tensors> requests;
  for (const auto& [name, tensor] : catalog.select(catalog.names())) {
    requests.resize(tensor.type.shape.at(0) / rows);
    for (std::int64_t index = 0; Tensors & request : requests)
      request[name] = io::load_rows(tensor, index++ * rows, rows);
  }
  return requests;
}

/// Keeps a number of requests in flight, each of which leaves the memory of its outputs to a later one.
class Client {
 public:
  Client(Pipeline& pipeline, std::vector<Tensors> requests, std::size_t in_flight)
      : pipeline_(pipeline), requests_(std::move(requests)), outputs_(in_flight) {
    for (Tensors& outputs : outputs_) outputs = pipeline_.submit(requests_.at(0)).get();
  }

  double seconds_for(std::size_t count) {
    const std::stop_source stop;
    std::deque<std::future<Tensors>> futures;
    Clock::time_point start;
    // The clock starts with the first answer, when the pipeline is full.
    for (std::size_t sent = 0, answered = 0; answered <= count; ++answered) {
      for (; futures.size() < outputs_.size(); ++sent) {
        futures.push_back(pipeline_.submit(
            requests_[sent % requests_.size()],
            {.cancellation = stop.get_token(), .outputs = outputs_[sent % outputs_.size()]}));
      }
      futures.front().get();
      futures.pop_front();
      if (answered == 0) start = Clock::now();
    }
    const std::chrono::duration<double> seconds = Clock::now() - start;
    stop.request_stop();
    for (const auto& future : futures) future.wait();
    return seconds.count();
  }

 private:
  Pipeline& pipeline_;
  std::vector<Tensors> requests_;
  std::vector<Tensors> outputs_;
};

}  // namespace

int main(int count, char** arguments) try {
  if (count != 7)
    return std::cerr << "usage: serving_bench MODEL INPUTS.npz DEVICES THREADS ROWS REPLICAS\n", 2;
  std::vector<Device> devices = parse_devices(arguments[3]);
  for (Device& device : devices) device.threads = std::stoi(arguments[4]);
  Pipeline pipeline{arguments[1],
                    {.devices = devices, .micro_batches = 1, .replicas = std::stoi(arguments[6])}};
  Client client{pipeline, load_requests(arguments[2], std::max(std::stoi(arguments[5]), 1)),
                2 * devices.size()};
  for (std::size_t requests = 0; std::cin >> requests;)
    std::cout << client.seconds_for(requests) << '\n' << std::flush;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
