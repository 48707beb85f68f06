#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "command_line.h"
#include "troupe/error.h"

int main(int count, char** arguments) {
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on the size of files is reported as any other failed write is.
  int status = troupe::cli::run_command_line({arguments + 1, arguments + count});
  if ((std::fflush(stdout) != 0 || std::ferror(stdout) != 0) && status == 0) {
    std::fputs("troupe: cannot write to the standard output\n", stderr);
    status = EXIT_FAILURE;
  }
  if (troupe::has_stuck_stages()) std::_Exit(status);
  return status;
}
