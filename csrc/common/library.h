// Every library header that a kernel body needs comes in here, ahead of a target's pragma. Included
// after it, their inline functions would be built for that target and then shared with the others.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include "table.h"
#include "threads.h"
