#include "pipeline/run/scheduler.h"

#include "base/log.h"
#include "base/overloaded.h"

namespace troupe::pipeline {

using actors::Receipt;

constexpr std::chrono::milliseconds step_watch_period{500};

Scheduler::Scheduler(actors::Context context, Recruiter recruiter, Plan plan,
                     std::chrono::duration<double> timeout)
    : Actor(std::move(context)), recruiter_(std::move(recruiter)), watchdog_(timeout) {
  recruit(std::move(plan));
}

void Scheduler::recruit(Plan plan) {
  crew_ = recruiter_(std::move(plan));
  watchdog_.forget_sites();
  board_.write([&](Statistics& statistics) {
    statistics.plan = std::make_shared<const Plan>(crew_->plan());
    statistics.stages.clear();
    for (int stage = 0; stage < crew_->plan().stage_count(); ++stage)
      statistics.stages.push_back({.stage = stage});
  });
}

void Scheduler::receive(scheduler_messages::Install& install) {
  const auto traffic = std::make_shared<Traffic>();
  const auto reconnects = std::make_shared<bool>();
  enqueue(Pause{[this, traffic, reconnects, programs = install.programs](const Receipt& receipt) {
    *traffic = traffic_of(programs, crew_->sites());
    *reconnects = !network_ || !network_->carries(*traffic);
    if (*reconnects) crew_->tell_devices(device_messages::Disconnect{receipt});
  }});
  enqueue(Pause{[this, traffic, reconnects, arenas = std::move(install.arenas)](const Receipt& receipt) {
    if (*reconnects) network_ = std::make_shared<const Network>(crew_->sites(), *traffic);
    crew_->tell_devices(device_messages::Equip{arenas, network_, *traffic, receipt});
  }});
  enqueue(Pause{[this, programs = std::move(install.programs), source = std::move(install.source),
                 briefing = std::move(install.briefing)](const Receipt& receipt) {
    for (Luggage& own : std::exchange(luggage_, {})) {
      const int stage = own.stage;
      crew_->tell_stage(stage, std::move(own));
    }
    const auto watched_source = [this, source](const StateTensor& tensor) {
      has_loaded_ = true;
      return source(tensor);
    };
    crew_->tell_stages(stage_messages::Load{programs, watched_source, receipt, briefing});
  }});
  // Last, since no GPU may allocate while another's first message to it is on its way.
  enqueue(Pause{[this, reconnects](const Receipt& receipt) {
    if (*reconnects) crew_->tell_devices(device_messages::Connect{receipt});
    ask_for_reports(receipt);
  }});
}

/// The old crew leaves nothing behind but its luggage, so the move has all the room that there is.
void Scheduler::receive(scheduler_messages::Replace& replace) {
  std::deque<Entry> diverted = divert_requests(replace);
  const auto moved = std::make_shared<Bytes>();
  const auto range = std::make_shared<std::optional<trace::Lifetime>>();
  enqueue(Pause{[this, range](const Receipt& receipt) {
    if (crew_->observer().annotates()) range->emplace(trace::Label{"rebalance", trace::Activity::rebalance});
    crew_->tell_devices(device_messages::Disconnect{receipt});
  }});
  enqueue(Pause{[this](const Receipt& receipt) {
    crew_->tell_stages(stage_messages::Pack{address<Luggage>()});
    crew_->tell_stages(stage_messages::Unload{receipt});
  }});
  enqueue(Pause{[this](const Receipt& receipt) { crew_->tell_devices(device_messages::Close{receipt}); }});
  enqueue(Pause{[this, moved, plan = std::move(replace.plan),
                 programs = replace.install.programs](const Receipt& /*receipt*/) {
    network_.reset();
    std::set<StateTensor> state;
    for (const SharedProgram& program : programs) state.insert(program->state.begin(), program->state.end());
    *moved = crew_->relocate(luggage_, plan, state);
    recruit(plan);
  }});
  receive(replace.install);
  enqueue(
      Pause{[this, moved, range, trigger = replace.trigger, step = replace.step](const Receipt& /*receipt*/) {
        range->reset();
        const auto now = std::chrono::steady_clock::now();
        board_.write([&](Statistics& statistics) {
          statistics.rebalances.push_back({step.value_or(statistics.finished_count), trigger.reason, *moved,
                                           now - std::max(trigger.noticed, last_landing_), now});
        });
      }});
  for (Entry& request : diverted) enqueue(std::move(request));
}

/// Takes from the end of the queue the requests that can go on under the new plan, even half-way.
std::deque<Scheduler::Entry> Scheduler::divert_requests(const scheduler_messages::Replace& replace) {
  std::deque<Entry> diverted;
  for (; !queue_.empty(); queue_.pop_back()) {
    auto* request = std::get_if<Request>(&queue_.back());
    if (request == nullptr || !replace.diversions.contains(request->serve.route)) break;
    request->serve.route = replace.diversions.at(request->serve.route);
    request->serve.deployment = replace.deployment;
    diverted.push_front(std::move(queue_.back()));
  }
  return diverted;
}

void Scheduler::receive(scheduler_messages::Serve& serve) {
  enqueue(Request{std::make_shared<Admission>(serve.job), std::move(serve)});
}

void Scheduler::receive(scheduler_messages::Perform& perform) {
  enqueue(Step{std::make_shared<Admission>(perform.job), perform.itinerary});
}

void Scheduler::receive(scheduler_messages::Download& download) {
  enqueue(Pause{[this, download](const Receipt& receipt) {
    crew_->tell_stage(download.tensor.stage,
                      stage_messages::Download{download.tensor, download.sink, receipt});
  }});
}

void Scheduler::receive(scheduler_messages::Drain& drain) {
  enqueue(Pause{[this](const Receipt& receipt) { ask_for_reports(receipt); }});
  enqueue(Pause{[this, drain](const Receipt& /*receipt*/) { drain.reply->set_value(statistics().stages); },
                [drain](const std::exception_ptr& error) { drain.reply->set_exception(error); }});
}

void Scheduler::receive(scheduler_messages::Stop& stop) {
  stopped_ = stop.reply;
  if (!failure_) {
    fail_all(std::make_exception_ptr(Cancelled{"the pipeline was shut down"}));
    queue_.emplace_back(
        Pause{[this](const Receipt& receipt) { crew_->tell_devices(device_messages::Disconnect{receipt}); }});
  }
  enqueue_closing();
  advance();
}

void Scheduler::enqueue_closing() {
  queue_.emplace_back(
      Pause{[this](const Receipt& receipt) { crew_->tell_stages(stage_messages::Unload{receipt}); }});
  queue_.emplace_back(
      Pause{[this](const Receipt& receipt) { crew_->tell_devices(device_messages::Close{receipt}); }});
  queue_.emplace_back(Pause{[this](const Receipt& /*receipt*/) {
    if (!failure_) end_with(std::make_exception_ptr(Cancelled{"the pipeline was shut down"}));
    crew_.reset();
    luggage_.clear();
    stopped_->set_value();
  }});
}

void Scheduler::receive(scheduler_messages::Landed& landed) {
  if (under_way_.erase(landed.number) == 0) return;
  if (!std::exchange(paused_, false)) {
    board_.write([](Statistics& statistics) { ++statistics.finished_count; });
    last_landing_ = std::chrono::steady_clock::now();
    reports_are_stale_ = true;
  }
  watchdog_.reset();
  advance();
}

void Scheduler::receive(StageReport& report) {
  board_.write([&](Statistics& statistics) { statistics.stages[report.stage] = report; });
  if (--awaited_report_count_ == 0) refresh_reports();
}

/// One round is under way at a time, so that reports never crowd out work.
void Scheduler::refresh_reports() {
  if (reports_are_stale_ && awaited_report_count_ == 0 && !paused_ && !failure_) ask_for_reports(nullptr);
}

void Scheduler::ask_for_reports(const Receipt& receipt) {
  reports_are_stale_ = false;
  awaited_report_count_ += crew_->plan().stage_count();
  crew_->tell_stages(stage_messages::Report{address<StageReport>(), receipt});
}

void Scheduler::receive(scheduler_messages::Failed& failed) {
  if (!failure_) fail_pipeline(failed.error, !under_way_.empty() && !paused_);
}

void Scheduler::end_with(std::exception_ptr error) {
  failure_ = std::move(error);
  ending_.set_value();
}

void Scheduler::fail_pipeline(std::exception_ptr error, bool logs_waits) {
  end_with(std::move(error));
  for (const auto& [number, admission] : under_way_) {
    if (admission) admission->cause = failure_;
  }
  fail_all(failure_);
  // Nothing that is under way can be counted on to come back.
  under_way_.clear();
  wavefront_ = {};
  paused_ = false;
  if (logs_waits) enqueue_inquest();
  queue_.emplace_back(Pause{[this](const Receipt& receipt) {
    crew_->abort_peers(failure_);
    if (network_) network_->abort();
    crew_->tell_devices(device_messages::Abort{receipt});
  }});
  if (stopped_) enqueue_closing();
  advance();
}

/// Asks the sites what they wait for, before the links let go of them. One that is stuck never answers.
void Scheduler::enqueue_inquest() {
  queue_.emplace_back(Pause{[this](const Receipt& receipt) {
    remind(std::chrono::milliseconds{250}, scheduler_messages::Landed{under_way_.begin()->first});
    if (watchdog_.begin_probe(crew_->sites()))
      crew_->tell_devices(
          device_messages::Probe{[this, receipt](Progress progress) { send(std::move(progress)); }});
  }});
  queue_.emplace_back(Pause{[this](const Receipt& /*receipt*/) {
    log::warning("when the pipeline failed:{}", watchdog_.describe_waits(crew_->plan(), crew_->sites()));
  }});
}

void Scheduler::watch() {
  if (!failure_ && !std::exchange(watching_, true)) remind(watchdog_.period(), scheduler_messages::Watch{});
}

void Scheduler::receive(scheduler_messages::Watch& /*watch*/) {
  watching_ = false;
  if (under_way_.empty() || failure_) return;
  if (has_loaded_.exchange(false)) watchdog_.reset();
  if (auto stall = watchdog_.check(crew_->plan(), crew_->sites(), paused_))
    return fail_pipeline(std::move(stall), false);
  if (watchdog_.begin_probe(crew_->sites())) crew_->tell_devices(device_messages::Probe{address<Progress>()});
  watch();
}

/// A step that has failed ends its job, so it is not waited for as long as other work is.
void Scheduler::receive(scheduler_messages::WatchSteps& /*watch*/) {
  watching_steps_ = !under_way_.empty() && !paused_ && !failure_;
  if (!watching_steps_) return;
  for (const auto& [number, admission] : under_way_) {
    if (admission->is_step && admission->job->has_failed() && std::exchange(admission->was_seen_failed, true))
      return fail_pipeline(admission->job->error(), true);
  }
  remind(step_watch_period, scheduler_messages::WatchSteps{});
}

void Scheduler::enqueue(Entry entry) {
  if (failure_) {
    abandon(entry, failure_);
    return;
  }
  queue_.push_back(std::move(entry));
  advance();
}

void Scheduler::abandon(Entry& entry, const std::exception_ptr& error) {
  std::visit(Overloaded{[&](const Pause& pause) {
                          if (pause.abandon) pause.abandon(error);
                        },
                        [&](const auto& work) { work.admission->job->fail(error); }},
             entry);
}

void Scheduler::fail_all(const std::exception_ptr& error) {
  for (const auto& [number, admission] : under_way_) {
    if (admission) admission->job->fail(error);
  }
  for (Entry& entry : std::exchange(queue_, {})) abandon(entry, error);
}

void Scheduler::advance() {
  while (!paused_) {
    if (queue_.empty()) {
      if (crew_) wavefront_.coast(under_way_.size(), *crew_);
      break;
    }
    if (crew_ && !std::holds_alternative<Request>(queue_.front())) wavefront_.flush(*crew_);
    if (!std::visit([this](auto& entry) { return start(entry); }, queue_.front())) break;
    queue_.pop_front();
  }
  if (crew_) crew_->dispatch();
  refresh_reports();
  board_.write([this](Statistics& statistics) {
    const auto is_work = [](const Entry& entry) { return !std::holds_alternative<Pause>(entry); };
    statistics.queued_count = static_cast<int>(std::ranges::count_if(queue_, is_work));
    statistics.in_flight_count = paused_ ? 0 : static_cast<int>(under_way_.size());
  });
}

// Each `start` begins as much as there is room for, and returns whether that was all.

bool Scheduler::start(Request& request) {
  const auto& [job, route, deployment] = request.serve;
  for (; request.admitted_count < route->division.count() && !job->has_failed(); ++request.admitted_count) {
    if (std::ssize(under_way_) == crew_->flights_max()) return false;
    auto part = std::make_shared<const Part>(deployment->rings.part(route->program_of(request.admitted_count),
                                                                    request.admitted_count, next_number_));
    wavefront_.tick(Wavefront::Rider{std::move(part), admit(request.admission)}, *crew_);
  }
  return true;
}

bool Scheduler::start(Step& step) {
  constexpr std::size_t steps_under_way_max = 2;
  if (under_way_.size() == steps_under_way_max) return false;
  step.admission->is_step = true;
  if (!std::exchange(watching_steps_, true)) remind(step_watch_period, scheduler_messages::WatchSteps{});
  const std::shared_ptr<const Flight> flight = admit(step.admission);
  for (const auto& [part, item] : step.itinerary->stops) {
    crew_->assign(item, {step.itinerary, &step.itinerary->parts[part]}, flight);
  }
  return true;
}

bool Scheduler::start(Pause& pause) {
  if (!under_way_.empty()) return false;
  paused_ = true;
  const Receipt receipt = track(nullptr);
  try {
    pause.start(receipt);
  } catch (...) {
    send(scheduler_messages::Failed{std::current_exception()});  // Ahead of the receipt.
  }
  return true;
}

Receipt Scheduler::track(std::shared_ptr<Admission> admission) {
  under_way_[next_number_] = std::move(admission);
  watch();
  return actors::make_receipt([this, number = next_number_++] { send(scheduler_messages::Landed{number}); });
}

std::shared_ptr<const Flight> Scheduler::admit(const std::shared_ptr<Admission>& admission) {
  const auto slot = static_cast<int>(next_number_ % crew_->flights_max());
  return std::make_shared<const Flight>(Flight{admission->job, slot, track(admission)});
}

}  // namespace troupe::pipeline
