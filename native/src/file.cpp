#include "src/file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "src/error.hpp"

namespace rnnx {

File::File(std::string path) : path_(std::move(path)) {
  struct stat status;
  if (stat(path_.c_str(), &status)) {
    if (errno == ENOENT || errno == ENOTDIR) return;
    refuse();
  }
  if (!S_ISREG(status.st_mode)) return;
  size_ = size_t(status.st_size);
  descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor_ < 0) refuse();
}

File::~File() {
  if (exists()) close(descriptor_);
}

// Less than size(), if the file has shrunk since.
Bytes File::read() const {
  Bytes bytes{std::unique_ptr<char[]>(new char[size_ + 1]), 0};
  while (bytes.size < size_) {
    const ssize_t got = ::read(descriptor_, &bytes.data[bytes.size], size_ - bytes.size);
    if (got == 0) break;
    if (got > 0) bytes.size += size_t(got);
    if (got < 0 && errno != EINTR) refuse();
  }
  bytes.data[bytes.size] = 0;
  return bytes;
}

void File::refuse() const {
  const std::string cause = std::generic_category().message(errno);
  fail(RNNX_INVALID_MODEL, "cannot read ", path_, ": ", cause);
}

}  // namespace rnnx
