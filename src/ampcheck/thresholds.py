"""Every fixed number that decides a verdict, with its reason.

The bounds that users may override are in tolerances.toml. docs/tolerances.md says what goes wrong
without each threshold. A "rounding" is the largest relative error of one rounding to a dtype.
"""

# Noise, and how much of it is sampled

NOISE = {"fp16": 2.0**-11, "bf16": 2.0**-8, "fp32": 2.0**-22}
"""The relative noise of a noisy replay: one rounding, or four in fp32, whose sums round often."""
EXTRA_STRENGTH = 2.0
"""The noise of extra samples, in roundings. It must flip every unit that real rounding can."""
JUMP_RATIO = 2.5
"""A noise sample this many times the median is a flipped unit. Smooth noise varies much less."""
DRAWS_AT_ALL_STEPS = 2
"""Extra noisy replays of the whole run, for a systematic error above its bound."""
NOISY_BASELINES = 4
"""Noisy fp32 trainings, for a loss curve outside its band. They show how far runs drift apart."""
EXTRA_BASELINES = 16
"""The most trainings with stronger noise that follow. Few contain a flipped router."""
PINNED_DRAWS = 8
"""A case's pinned noise samples, or a script's pinned steps. They give a floor to a quarter."""
PINNED_LAST_STEPS = 3
"""So many of a script's pinned steps are its last ones, for a fault that begins late."""
CASE_PASSES, SCRIPT_PASSES = 128, 64
"""The most extra passes at steps above their bound. A flip can need dozens to recur."""

# Gradients

NEAR_ZERO_GRADIENT = 1e-4
"""A gradient under this share of the model's average is rounding noise in fp32 too."""
CANCELLED_GRADIENT = 0.1
"""Under this share of its usual size, a gradient is mostly rounding, and its size is not judged."""
SYSTEMATIC_LEAST_STEPS = 6
"""With fewer steps, too few are left after trimming to estimate a standard error."""
SYSTEMATIC_TRIM = 0.2
"""The share of steps left out at each end of the mean, so that rare flips do not move it."""
SYSTEMATIC_FULL_STEPS = 16
"""A standard error from n < 16 steps is widened by 16 / n, which follows Student's t."""
PIN_ABOVE_ROUNDINGS = 6
"""A systematic bound above this many roundings could miss 3% in bf16, and gets a pinned replay."""
PINNED_MOST_ERROR = 0.25
"""A larger error across a pinned gradient comes from inside a layer, where nothing is pinned."""
PINNED_STEP_ERROR = 0.1
"""A pinned gradient's size or direction may be off by this at any step: 25 roundings in bf16."""
PINNED_ACROSS_SHARE = 0.5
"""The bound allows this share of the error across a gradient, which could have fallen along it."""

# When a comparison proves nothing

WIDEST_USEFUL_BOUND = 0.5
"""Under a wider bound, a gradient of half its size would pass."""
SATURATED_FLOOR = 0.25
"""Above this floor, errors no longer grow in proportion to the noise, so the floor is a guess."""
SATURATED_MARGIN = 2
"""An error must then be this many times its bound to count as a fault."""
MOST_SKIPPED_SHARE = 0.5
"""A run that skips more of its steps leaves too few to test."""

# Overflows in a row, at loss scales no higher than the last one that worked

STUCK_STREAK = 10
"""By then a scale that halves is 512 times lower. Gradients do not grow that much in a step."""
SUSPECT_STREAK = 3
"""Paddle's scaler backs off after one or two overflows, so the third is at a lower scale."""
STUCK_SCALE_RATIO = 16
"""The scale is not the cause of an overflow if it is this many times lower than one that worked."""
STUCK_SIZE_RATIO = 8
"""The scaled gradients must then be this many times smaller too. So they may have doubled."""
SAFE_GRADIENT_NORM = 1024
"""Unscaled gradients under this norm are 64 times below fp16's largest number."""

# Dtypes, initialisation and memory

LEAST_SAMPLE = 64
"""The fewest values from which a dtype or a spread is inferred. Fewer could match by chance."""
INIT_SPREAD_RATIO = 2.0
"""Lazy and eager draws of at least LEAST_SAMPLE numbers differ far less in spread by chance."""
INIT_CONSTANT_RTOL = 0.01
"""The baseline's constants are rounded to fit bf16, which moves them by up to 0.4%."""
LEAST_SHARDING_SAVING = 0.5
"""The share of the redundant bytes that sharding must free. The allocator rounds tensors up."""
MOST_RECOMPUTE_PEAK = 0.75
"""The share of the peak that recompute may keep. One block's activations are alive again."""

# Users' scripts

INPUT_SPREAD_SHARE, INPUT_SIZE_SHARE = 0.05, 2.0**-7
"""How far a rerun's inputs may move: a script may compute them under AMP, or cast them to bf16."""
INPUT_LARGEST = 6e4
"""Inputs are clamped to this first, because a mask's "minus infinity" depends on its dtype."""
FP32_MATCH_RTOL = 1e-5
"""Results this close are the same fp32 computation: one fp16 rounding is 50 times more."""
LEAST_UNSCALED_CLIP = 0.05
"""A clip limit under this, once unscaled, was not chosen with the loss scale in mind."""
MOST_LOST_UPDATES = 0.01
"""The share of updates that half weights may round away. Some are always that small."""
MOST_STUCK_IN_AVERAGE = 0.5
"""The share of a moving average's updates that may round away. Beyond it, most never arrive."""
AVERAGE_DISTANCE = 0.5
"""A tensor this near a weight, relative to its norm, is a copy. An unrelated one is 1.4 away."""

# Ops and contracts

OP_RTOL = {"fp32": 256 * 2.0**-24, "fp16": 8 * 2.0**-11, "bf16": 8 * 2.0**-8}
"""Shares of a result's largest value. A wrong sharding rule is off by about that whole value."""
OP_FEW_VALUES = 8
"""So few values may all be sums that nearly cancel. Their terms are about 1, so 1 is the scale."""
KNOWN_VALUE_RTOL = 1e-3
"""How closely a wrong result must match the five digits that are recorded for its known bug."""
KNOWN_FACTOR_RTOL = 0.02
"""How far rounding to half may move a wrong gradient's factor outside its known bug's range."""
CONTRACT_ATOL = 2e-5
"""Contracts take a few fp32 steps with numbers near 1, and fp32 holds 1 - 0.999 to 1e-5."""

# The culprit of a failure

CULPRIT_ROUNDINGS = 16
"""A result is wrong beyond this many roundings. Correct layers stay within a few."""
CULPRIT_GROWTH = 4.0
"""A layer that multiplies its inputs' error by more than this is a cause of the error."""
CULPRIT_FLUSHED_SHARE = 0.05
"""An underflow in fewer of a result's elements is blamed only for a NaN or an infinity."""
MOST_FLUSHED = 0.1
"""The share of the gradients' norm that may underflow, in unscaling or in one op."""
