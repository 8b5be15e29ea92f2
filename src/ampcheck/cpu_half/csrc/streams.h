// The order that a GPU's streams force on a static graph's sends and receives.
#pragma once

#include "group.h"

namespace cpu_half {

// NCCL finishes a large send only once its peer receives, and its stream waits until then. So on the
// compute stream the rank waits at once, and on another stream before that stream's next receive.
void AfterSend(const phi::CPUContext& context, Span sent, int peer);
void BeforeReceive(const phi::CPUContext& context);
void AfterReceive(const phi::CPUContext& context, Span received, int peer);

}  // namespace cpu_half
