#include "graph/onnx/data_files.h"

#include "base/errors.h"
#include "base/text.h"

namespace troupe::graph::importer {
namespace {

namespace fs = std::filesystem;

/// A file that is held open outlives being saved over. Some exporters write a file for each tensor, though,
/// and a process may open only so many.
constexpr std::size_t held_files_max = 64;

bool leaves_folder(const fs::path& relative) { return relative.empty() || *relative.begin() == ".."; }

fs::path real_path(const fs::path& path) {
  std::error_code error;
  fs::path real = fs::weakly_canonical(path, error);
  if (error) refuse("cannot follow {}: {}", quote(path.string()), error.message());
  return real;
}

}  // namespace

DataFile::DataFile(fs::path model, std::string location, bool stays_open)
    : model_(std::move(model)), location_(std::move(location)) {
  const fs::path path = resolve();
  try {
    if (stays_open) held_ = std::make_shared<io::InputFile>(path);
  } catch (const Refusal&) {
    held_ = nullptr;  // Planning does without the file, and `open` will give the reason.
  }
}

std::shared_ptr<const io::InputFile> DataFile::open() const {
  return held_ ? held_ : std::make_shared<io::InputFile>(resolve());
}

fs::path DataFile::resolve() const {
  const fs::path location{location_};
  if (location.is_relative() && location_.find('\0') == std::string::npos &&
      !leaves_folder(location.lexically_normal())) {
    fs::path path = model_.parent_path() / location;
    const fs::path real = real_path(path);
    // In the Hugging Face cache, the model and its data are both links into one folder of blobs.
    if (!leaves_folder(real.lexically_relative(real_path(model_.parent_path()))) ||
        real.parent_path() == real_path(model_).parent_path()) {
      return path;
    }
  }
  refuse("the external data {} lies outside the model's folder; copy it beside the model", quote(location_));
}

std::shared_ptr<const DataFile> DataFiles::at(const std::string& location) {
  auto& file = files_[location];
  if (!file) file = std::make_shared<DataFile>(model_, location, files_.size() <= held_files_max);
  return file;
}

}  // namespace troupe::graph::importer
