// The per-element maths, written once. Define AMP_TARGET and include a header of lanes/ first.
#pragma once

#include "codes.h"
#include "gradients.h"
#include "layouts.h"
#include "loss_scale.h"
#include "optimizers.h"
#include "statistics.h"
#include "writes.h"
#include "weights.h"
