// Wrong SPMD rules. Loaded ahead of Paddle, each takes the place of Paddle's own.
// The types are stand-ins: a symbol depends only on their names, and a result is only passed on.
#include <vector>

namespace phi {
class DenseTensor;
}
namespace paddle::experimental {
template <typename T> class ScalarBase;
template <typename T> class IntArrayBase;
}

namespace phi::distributed {

class DistMetaTensor;
struct SpmdInfo {
  SpmdInfo(const SpmdInfo&);
};
using X = const DistMetaTensor&;
using Scalar = const paddle::experimental::ScalarBase<DenseTensor>&;
using Ints = const paddle::experimental::IntArrayBase<DenseTensor>&;
SpmdInfo ElementwiseUnaryInferSpmd(X);
SpmdInfo ElementwiseUnaryWithPartialInferSpmd(X);
SpmdInfo ElementwiseUnaryGradInferSpmd(X, X);

// These keep a split of the dim that the op works along.
SpmdInfo SoftmaxInferSpmd(X x, int) { return ElementwiseUnaryInferSpmd(x); }
SpmdInfo TriuInferSpmd(X x, int) { return ElementwiseUnaryInferSpmd(x); }
SpmdInfo RollInferSpmdDynamic(X x, Ints, const std::vector<long>&) { return ElementwiseUnaryInferSpmd(x); }
SpmdInfo TransposeInferSpmd(X x, const std::vector<int>&) { return ElementwiseUnaryInferSpmd(x); }

// These take the op for linear, and let a partial input through.
SpmdInfo GeluInferSpmd(X x, bool) { return ElementwiseUnaryWithPartialInferSpmd(x); }
SpmdInfo EluInfoSpmd(X x, float) { return ElementwiseUnaryWithPartialInferSpmd(x); }
SpmdInfo SeluInfoSpmd(X x, float, float) { return ElementwiseUnaryWithPartialInferSpmd(x); }
SpmdInfo ClipInferSpmd(X x, Scalar, Scalar) { return ElementwiseUnaryWithPartialInferSpmd(x); }
SpmdInfo PowInferSpmd(X x, Scalar) { return ElementwiseUnaryWithPartialInferSpmd(x); }

// Only the gradient is wrong, in an op that also has a known bug of its gradient.
SpmdInfo TileGradInferSpmdDynamic(X x, X gradient, Ints) { return ElementwiseUnaryGradInferSpmd(x, gradient); }

}  // namespace phi::distributed
