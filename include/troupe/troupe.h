#pragma once

// All of the library but the optional adapters, troupe/asio.h and troupe/dlpack.h, and troupe/text.h.

#include "troupe/generator.h"
#include "troupe/inspect.h"
#include "troupe/model.h"
#include "troupe/pipeline.h"
#include "troupe/planning.h"
#include "troupe/ranks.h"
#include "troupe/schedule.h"
#include "troupe/trainer.h"
