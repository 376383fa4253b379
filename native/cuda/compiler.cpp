#include "cuda/compiler.hpp"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <memory>
#include <optional>
#include <random>

namespace rnnx::cuda {
namespace {

namespace fs = std::filesystem;

std::string hash_of(const std::string& bytes) { return join(std::hash<std::string>()(bytes)); }

// A cubin in the user's cache. The cache only saves time, so its failures are ignored.
// The file is a line with the hash of the key and the cubin, then the cubin.
class CacheEntry {
 public:
  // `key` must include everything that the cubin depends on.
  explicit CacheEntry(std::string key) : key_(std::move(key)) {
    const char *cache = std::getenv("XDG_CACHE_HOME"), *home = std::getenv("HOME");
    fs::path parent = cache ? cache : "";
    if (parent.empty() && home && *home) parent = fs::path(home) / ".cache";
    if (!parent.empty()) path_ = parent / "rnnx" / (hash_of(key_) + ".cuda");
  }

  // Returns the cubin, or nothing if the entry is absent or damaged.
  std::optional<std::string> read() const {
    std::ifstream file(path_, std::ios::binary);
    std::string hash;
    if (!std::getline(file, hash)) return {};
    std::string cubin(std::istreambuf_iterator<char>(file), {});
    if (hash != hash_of(key_ + cubin)) return {};
    return cubin;
  }

  // Stores the cubin, and beside it the log, which lists each kernel's registers and spills.
  void write(const std::string& cubin, const std::string& log) const {
    if (path_.empty()) return;
    std::error_code ignored;
    fs::create_directories(path_.parent_path(), ignored);
    const fs::path staging = path_.parent_path() / join(".rnnx-", std::random_device()());
    std::ofstream(staging, std::ios::binary) << hash_of(key_ + cubin) << '\n' << cubin;
    fs::rename(staging, path_, ignored);
    fs::remove(staging, ignored);
    std::ofstream(fs::path(path_).replace_extension(".log")) << log;
  }

 private:
  std::string key_;
  fs::path path_;
};

template <typename Size, typename Read>
std::string read(Handle program, const Size& size_of, const Read& read_into) {
  size_t size = 0;
  size_of.call(program, &size);
  std::string bytes(size, '\0');
  read_into.call(program, bytes.data());
  return bytes;
}

}  // namespace

std::string compile(const Nvrtc& nvrtc, int capability, const std::string& file,
                    const std::vector<std::string>& macros) {
  int major = 0, minor = 0;
  nvrtc.version.call(&major, &minor);
  const std::string version = join("NVRTC ", major, ".", minor);
  std::vector<std::string> options{join("--gpu-architecture=sm_", capability), "--std=c++17",
                                   "--ptxas-options=--verbose", "--generate-line-info"};
  for (const std::string& macro : macros) options.push_back("-D" + macro);

  std::string command = version + " " + file, text;
  std::vector<const char*> names, texts, arguments;
  for (const std::string& option : options) {
    command += " " + option;
    arguments.push_back(option.c_str());
  }
  for (const Source& source : kSources) {
    if (source.name == file) {
      text = source.text;
    } else if (!std::string_view(source.name).ends_with(".cu")) {
      names.push_back(source.name);
      texts.push_back(source.text);
    }
  }
  std::string key = command + text;
  for (const char* header : texts) key += header;
  const CacheEntry entry(key);
  if (std::optional<std::string> cubin = entry.read()) return *cubin;

  Handle program = nullptr;
  nvrtc.create.call(&program, text.c_str(), file.c_str(), int(names.size()), texts.data(),
                    names.data());
  const auto destroy = [&](Handle made) { nvrtc.destroy.try_call(&made); };
  const std::unique_ptr<void, decltype(destroy)> owner(program, destroy);
  const int status = nvrtc.compile.try_call(program, int(arguments.size()), arguments.data());
  const std::string log = read(program, nvrtc.log_size, nvrtc.log).c_str();
  if (status) {
    fail(RNNX_UNAVAILABLE, version, " cannot compile for sm_", capability,
         " (a newer one may): ", log);
  }
  const std::string cubin = read(program, nvrtc.cubin_size, nvrtc.cubin);
  entry.write(cubin, command + "\n" + log);
  return cubin;
}

}  // namespace rnnx::cuda
