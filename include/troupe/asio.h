#pragma once

#include <boost/asio/associated_cancellation_slot.hpp>
#include <boost/asio/async_result.hpp>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/post.hpp>

#include <memory>
#include <stop_token>
#include <utility>

#include "troupe/generator.h"
#include "troupe/pipeline.h"

namespace troupe {
namespace detail {

/// A copyable function that posts a handler to its own executor, which it keeps running until then.
template <class Result, class Handler>
auto posting(Handler handler) {
  auto work = boost::asio::make_work_guard(handler);
  const auto waiting =
      std::make_shared<std::pair<Handler, decltype(work)>>(std::move(handler), std::move(work));
  return [waiting](const std::exception_ptr& error, Result result) {
    const auto guard = std::move(waiting->second);
    boost::asio::post(guard.get_executor(),
                      [own = std::move(waiting->first), error, result = std::move(result)]() mutable {
                        std::move(own)(error, std::move(result));
                      });
  };
}

}  // namespace detail

/// Pipeline::post for any Asio completion token, with the signature void(std::exception_ptr, Tensors).
/// The handler runs on its own executor, and Asio's cancellation cancels the request. It never waits.
template <class Token>
auto async_submit(Pipeline& pipeline, Tensors inputs, RequestOptions options, Token&& token) {
  namespace asio = boost::asio;
  const auto start = [&pipeline](auto handler, Tensors tensors, RequestOptions request) {
    const std::stop_source stop;
    const auto cancel = [stop](auto... /*reason*/) { std::stop_source{stop}.request_stop(); };
    auto slot = asio::get_associated_cancellation_slot(handler);
    if (slot.is_connected()) slot.assign(cancel);
    const auto relay = std::make_shared<std::stop_callback<std::function<void()>>>(
        std::exchange(request.cancellation, stop.get_token()), cancel);

    const auto complete = [relay, post = detail::posting<Tensors>(std::move(handler))](
                              const std::exception_ptr& error, Tensors outputs) {
      post(error, std::move(outputs));
    };
    try {
      pipeline.post(std::move(tensors), complete, std::move(request));
    } catch (const Cancelled&) {
      complete(std::current_exception(), {});
    }
  };
  return asio::async_initiate<Token, void(std::exception_ptr, Tensors)>(start, token, std::move(inputs),
                                                                        std::move(options));
}

template <class Token>
auto async_submit(Pipeline& pipeline, Tensors inputs, Token&& token) {
  return async_submit(pipeline, std::move(inputs), {}, std::forward<Token>(token));
}

/// TokenStream::next likewise, with the signature void(std::exception_ptr, std::optional<Token>). Asio's
/// cancellation cancels the sequence.
template <class CompletionToken>
auto async_next(TokenStream& stream, CompletionToken&& token) {
  namespace asio = boost::asio;
  const auto start = [&stream](auto handler) {
    auto slot = asio::get_associated_cancellation_slot(handler);
    if (slot.is_connected())
      slot.assign([stop = stream.stop_source()](auto /*reason*/) mutable { stop.request_stop(); });
    stream.next(detail::posting<std::optional<Token>>(std::move(handler)));
  };
  return asio::async_initiate<CompletionToken, void(std::exception_ptr, std::optional<Token>)>(start, token);
}

}  // namespace troupe
