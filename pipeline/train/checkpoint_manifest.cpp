#include "pipeline/train/checkpoint_manifest.h"

#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/text.h"
#include "io/checksum.h"

namespace troupe::pipeline {
namespace {

using Json = nlohmann::json;

constexpr int manifest_format = 2;

/// Names each field of the state once, for writing and reading alike.
template <class State, class Visit>
void for_each_field(State& state, std::int64_t format, Visit visit) {
  visit("step", state.step);
  visit("data_position", state.data_position);
  visit("data_rows", state.data_rows);
  visit("batch_size", state.order.batch_size);
  visit("shuffle", state.order.shuffle);
  visit("seed", state.order.seed);
  visit("micro_batches", state.micro_batches);
  visit("threads", state.threads);
  visit("optimizer", state.optimizer);
  if (format < 2) return;
  visit("operators_crc32", state.operators);
  visit("frozen_crc32", state.frozen);
  visit("data_crc32", state.data);
  visit("met_bad_data", state.met_bad_data);
  if (state.precision != Precision::fp16) return;
  visit("loss_scale", state.loss_scale.factor);
  visit("steady_steps", state.loss_scale.steady_steps);
  visit("skipped_steps", state.loss_scale.skipped_steps);
}

/// Covers what was understood, not the text, so a manifest survives being laid out anew.
Json unsigned_json(const Manifest& manifest, std::int64_t format) {
  Json json{{"format", format}, {"tensors", Json::object()}};
  for_each_field(manifest.state, format, [&](const char* key, const auto& field) { json[key] = field; });
  if (manifest.state.precision != Precision::model) json["precision"] = to_string(manifest.state.precision);
  if (const auto& score = manifest.state.score)
    json["evaluation"] = {{"loss", score->loss}, {"data_crc32", score->data}};
  for (const auto& [name, value] : manifest.state.settings) json["settings"][name] = Json::parse(value);
  for (const auto& [name, entry] : manifest.tensors) {
    json["tensors"][name] = {{"type", entry.type}, {"crc32", entry.checksum}};
  }
  return json;
}

Manifest manifest_from(const Json& json, std::int64_t format) {
  Manifest manifest;
  manifest.state.precision = parse_precision(json.value("precision", "model"));
  for_each_field(manifest.state, format, [&](const char* key, auto& field) { json.at(key).get_to(field); });
  if (const auto score = json.find("evaluation"); score != json.end())
    manifest.state.score = {score->at("loss").get<double>(), score->at("data_crc32").get<Checksums>()};
  const Json settings = json.value("settings", Json::object());
  for (const auto& [name, value] : settings.items()) manifest.state.settings[name] = value.dump();
  for (const auto& [name, entry] : json.at("tensors").get_ref<const Json::object_t&>()) {
    manifest.tensors[name] = {entry.at("type").get<std::string>(), entry.at("crc32").get<std::uint32_t>()};
  }
  return manifest;
}

}  // namespace

void write_manifest(const std::filesystem::path& path, const Manifest& manifest) {
  Json json = unsigned_json(manifest, manifest_format);
  json["crc32"] = io::checksum_of(json.dump());
  io::write_file(path, json.dump(2) + '\n');
}

Manifest read_manifest(const std::filesystem::path& path) {
  const std::string source = quote(path.string());
  try {
    const Json json = Json::parse(io::read_text(path));
    const auto format = json.at("format").get<std::int64_t>();
    if (format > manifest_format) {
      throw NewerFormat(
          fmt::format("{} has checkpoint format {}, but this troupe reads only up to format {}; resume with "
                      "the newer troupe that wrote it",
                      source, format, manifest_format));
    }
    Manifest manifest = manifest_from(json, format);
    if (format < 1 || json.at("crc32") != io::checksum_of(unsigned_json(manifest, format).dump())) {
      refuse("{} does not match its checksum", source);
    }
    return manifest;
  } catch (const Json::exception& error) {
    refuse("{} is not a manifest: {}", source, printable(error.what()));
  }
}

}  // namespace troupe::pipeline
