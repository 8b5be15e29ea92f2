// How the library's kernels and collectives report a failure.
#pragma once

#include <string>

#include "paddle/common/enforce.h"

namespace cpu_half {

// Dygraph passes only Paddle's own kind of exception on to Python. Any other aborts the process.
[[noreturn]] inline void Fail(const std::string& message, common::ErrorCode code = common::ErrorCode::PRECONDITION_NOT_MET) {
  throw common::enforce::EnforceNotMet(common::ErrorSummary(code, message), "cpu_half", 0);
}

}  // namespace cpu_half
