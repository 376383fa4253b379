#include "engines/streams.hpp"
