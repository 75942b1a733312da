#pragma once

#include <sstream>
#include <stdexcept>

namespace sennit {

// Throws std::invalid_argument, which Python sees as ValueError, with the parts joined as its message.
template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (holds) return;
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

}  // namespace sennit
