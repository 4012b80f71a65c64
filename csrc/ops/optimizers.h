// The optimizers. Each unscales, clips, updates and writes the half weight in one pass.
#pragma once

#include "weights.h"

namespace amp::AMP_TARGET {

// What every update shares: its first three columns and first five numbers.
struct Update {
  enum { kGrad };
  enum { kLr, kWeightDecay, kGradFactor, kMaxNorm, kDecoupled, kOwnNumbers };

  float lr, decay, unscale, grad_factor;
  bool decoupled;  // weight decay bypasses the optimizer's state
  Noise noise;

  static AMP_INLINE double learning_rate(const Launch& launch) {
    return launch.lr ? double{*launch.lr} : launch.numbers[kLr];
  }
  static AMP_INLINE float number(const Launch& launch, int which) {
    return static_cast<float>(launch.numbers[which]);
  }

  AMP_INLINE Update(const Launch& launch, const Row& row, int64_t begin)
      : lr(static_cast<float>(learning_rate(launch))),
        decay(number(launch, kWeightDecay)),
        unscale(inverse_scale(launch)),
        grad_factor(number(launch, kGradFactor) *
                    clip_factor(launch, row, launch.numbers[kMaxNorm])),
        decoupled(launch.numbers[kDecoupled] != 0),
        noise(launch, row, begin) {}

  // Two roundings, as when an earlier pass unscales: both ways give the same bits.
  // The sum lets the caller confirm that it clipped by the norm of these very gradients.
  template <class Cursor>
  AMP_INLINE Floats gradient(Cursor& at) const {
    const Floats grad = at.load(kGrad) * unscale;
    at.add_square(grad);
    return grad * grad_factor;
  }

  AMP_INLINE Floats plus_decay(Floats value, Floats weight, bool applies) const {
    return applies && decay != 0 ? value + weight * decay : value;
  }
};

// Updates with two running averages and a step count.
template <int kStepColumn>
struct Averaging : Update {
  enum { kBeta1 = kOwnNumbers, kBeta2, kEps, kBiasCorrection, kGradAveraging, kOption };

  float beta1, beta2, fresh1, fresh2, eps;  // fresh: the share of the new value
  float boost1, boost2;                     // 1 / (1 - beta1^t) and 1 / sqrt(1 - beta2^t)

  static AMP_INLINE void advance(const Launch&, const Row& row) {
    row.scalar<float>(kStepColumn) += 1;
  }

  AMP_INLINE Averaging(const Launch& launch, const Row& row, int64_t begin,
                       int step_column = kStepColumn)
      : Update(launch, row, begin),
        beta1(number(launch, kBeta1)),
        beta2(number(launch, kBeta2)),
        fresh1(launch.numbers[kGradAveraging] != 0 ? float(1 - launch.numbers[kBeta1]) : 1.0f),
        fresh2(float(1 - launch.numbers[kBeta2])),
        eps(number(launch, kEps)),
        boost1(1),
        boost2(1) {
    if (launch.numbers[kBiasCorrection] == 0) return;
    const double step = row.scalar<float>(step_column);
    boost1 = float(1 / (1 - pow(launch.numbers[kBeta1], step)));
    boost2 = float(1 / sqrt(1 - pow(launch.numbers[kBeta2], step)));
  }

  // Returns the new averages unrounded, as the update should see them.
  template <class Cursor>
  AMP_INLINE void average(Cursor& at, Floats grad, Floats& mean, Floats& square) const {
    mean = at.load(3) * beta1 + grad * fresh1;
    square = at.load(4) * beta2 + grad * fresh2 * grad;
    store_rounded(at, 3, mean, noise, 1);
    store_rounded(at, 4, square, noise, 2);
  }

  AMP_INLINE Floats direction(Floats mean, Floats square) const {
    return mean * boost1 / (root(square) * boost2 + eps);
  }
};

// Columns: grad, param, companion, exp_avg, exp_avg_sq, max_exp_avg_sq (AMSGrad), step.
struct Adam : Averaging<6> {
  enum { kPeak = 5, kStep };
  static constexpr Signature signature() {
    return {6, 7, 0b1011011, 0b111111, 0b1111110, 0b100, false, true};
  }

  float shrink;

  AMP_INLINE Adam(const Launch& launch, const Row& row, int64_t begin, int step_column = kStep)
      : Averaging(launch, row, begin, step_column),
        shrink(decoupled ? float(1 - learning_rate(launch) * launch.numbers[kWeightDecay]) : 1) {}

  template <class Cursor>
  AMP_INLINE void operator()(Cursor& at) const {
    const Floats weight = load_weight(at);
    Floats mean, square;
    average(at, plus_decay(gradient(at), weight, !decoupled), mean, square);
    if (at.has(kPeak)) {
      const Floats peak = at.load(kPeak);
      square = peak > square ? peak : square;
      store_rounded(at, kPeak, square, noise, 2);
    }
    descend(at, weight, mean, square);
  }

  template <class Cursor>
  AMP_INLINE void descend(Cursor& at, Floats weight, Floats mean, Floats square) const {
    store_weight(at, weight * shrink - direction(mean, square) * lr, noise);
  }
};

// Columns: grad, param, companion, momentum_buffer.
struct Sgd : Update {
  enum { kBuffer = 3 };
  enum { kMomentum = kOwnNumbers, kDampening, kNesterov, kFirstRun };
  static constexpr Signature signature() { return {4, 4, 0b0011, 0b1111, 0b1110, 0b100}; }

  float momentum, fresh;
  bool nesterov, first_run;

  static AMP_INLINE void advance(const Launch&, const Row&) {}

  AMP_INLINE Sgd(const Launch& launch, const Row& row, int64_t begin)
      : Update(launch, row, begin),
        momentum(number(launch, kMomentum)),
        fresh(float(1 - launch.numbers[kDampening])),
        nesterov(launch.numbers[kNesterov] != 0),
        first_run(launch.numbers[kFirstRun] != 0) {}

  template <class Cursor>
  AMP_INLINE void operator()(Cursor& at) const {
    const Floats weight = load_weight(at);
    Floats step = plus_decay(gradient(at), weight, !decoupled);
    if (at.has(kBuffer)) {
      Floats buffer = first_run ? step : at.load(kBuffer) * momentum + step * fresh;
      buffer = store_rounded(at, kBuffer, buffer, noise, 1);
      step = nesterov ? step + buffer * momentum : buffer;
    }
    store_weight(at, weight - plus_decay(step, weight, decoupled) * lr, noise);
  }
};

// Columns: grad, param, companion, sum, step.
struct Adagrad : Update {
  enum { kSum = 3, kStep };
  enum { kEps = kOwnNumbers, kLrDecay };
  static constexpr Signature signature() {
    return {4, 5, 0b11011, 0b1111, 0b11110, 0b100, false, true};
  }

  float eps;

  static AMP_INLINE void advance(const Launch&, const Row& row) { row.scalar<float>(kStep) += 1; }

  AMP_INLINE Adagrad(const Launch& launch, const Row& row, int64_t begin)
      : Update(launch, row, begin), eps(number(launch, kEps)) {
    const double earlier = double{row.scalar<float>(kStep)} - 1;
    lr = float(learning_rate(launch) / (1 + earlier * launch.numbers[kLrDecay]));
  }

  template <class Cursor>
  AMP_INLINE void operator()(Cursor& at) const {
    const Floats weight = load_weight(at);
    const Floats grad = plus_decay(gradient(at), weight, !decoupled);
    const Floats sum = at.load(kSum) + grad * grad;
    store_rounded(at, kSum, sum, noise, 1);
    store_weight(at, weight - plus_decay(grad / (root(sum) + eps), weight, decoupled) * lr, noise);
  }
};

// LAMB's first pass: the averages, and the squared norms of the weight and of its update.
// Columns: grad, param, companion, exp_avg, exp_avg_sq, step. Option: LAMB's own gradient limit.
struct LambMoments : Averaging<5> {
  static constexpr Signature signature() {
    return {5, 6, 0b111011, 0b11111, 0b111000, 0b100, false, true};
  }

  AMP_INLINE LambMoments(const Launch& launch, const Row& row, int64_t begin)
      : Averaging(launch, row, begin) {
    const double limit = launch.numbers[kOption];
    if (!launch.sum_sq || limit <= 0) return;
    const double norm = sqrt(*launch.sum_sq) * fabs(double{grad_factor});
    if (norm > limit) grad_factor *= float(limit / norm);
  }

  template <class Cursor>
  AMP_INLINE void operator()(Cursor& at) const {
    const Floats weight = load_weight(at);
    const Floats grad = at.load(kGrad) * unscale * grad_factor;
    Floats mean, square;
    average(at, plus_decay(grad, weight, !decoupled), mean, square);
    at.add_square(weight);
    at.add_second_square(plus_decay(direction(mean, square), weight, decoupled));
  }
};

// LAMB's second pass works the update out again, which leaves the gradient intact and needs no
// buffer. Columns as above. Option: use the trust ratio without weight decay too.
struct LambApply : Averaging<5> {
  static constexpr Signature signature() { return {5, 6, 0b111011, 0b11110, 0b00110, 0b100}; }

  AMP_INLINE LambApply(const Launch& launch, const Row& row, int64_t begin)
      : Averaging(launch, row, begin) {
    if (!launch.stats || (decay == 0 && launch.numbers[kOption] == 0)) return;
    const double weight = launch.stats[2 * row.index], update = launch.stats[2 * row.index + 1];
    if (weight != 0 && update != 0) lr = float(learning_rate(launch) * sqrt(weight / update));
  }

  template <class Cursor>
  AMP_INLINE void operator()(Cursor& at) const {
    const Floats weight = load_weight(at);
    const Floats update = plus_decay(direction(at.load(3), at.load(4)), weight, decoupled);
    store_weight(at, weight - update * lr, noise);
  }
};

// Columns: grad, param, companion, exp_avg, the running norm of the tensor, step.
// `stats` measures the unscaled gradients. Option: a sum of the flags below.
struct NovoGrad : Averaging<5> {
  enum { kMean = 3, kNorm, kStep };
  enum { kInfinityNorm = 1, kStartAtZero = 2 };
  static constexpr Signature signature() {
    return {4, 6, 0b111011, 0b1111, 0b111110, 0b100, false, true};
  }

  float divisor;

  static AMP_INLINE void advance(const Launch& launch, const Row& row) {
    Averaging::advance(launch, row);
    if (!launch.stats) return;
    const int flags = static_cast<int>(launch.numbers[kOption]);
    const double* stats = launch.stats + 2 * row.index;
    const double norm = (flags & kInfinityNorm ? stats[1] : sqrt(stats[0])) *
                        fabs(launch.numbers[kGradFactor]) *
                        clip_factor(launch, row, launch.numbers[kMaxNorm]);
    const bool seeds = row.scalar<float>(kStep) == 1 && !(flags & kStartAtZero);
    const double old = seeds ? norm : row.scalar<float>(kNorm), beta = launch.numbers[kBeta2];
    row.scalar<float>(kNorm) =
        float(flags & kInfinityNorm ? beta * old + (1 - beta) * norm
                                    : sqrt(beta * old * old + (1 - beta) * norm * norm));
  }

  AMP_INLINE NovoGrad(const Launch& launch, const Row& row, int64_t begin)
      : Averaging(launch, row, begin), divisor(row.scalar<float>(kNorm) * boost2 + eps) {}

  template <class Cursor>
  AMP_INLINE void operator()(Cursor& at) const {
    const Floats weight = load_weight(at), grad = gradient(at);
    const Floats fresh = decoupled ? grad : plus_decay(grad / divisor, weight, true);
    const Floats mean = at.load(kMean) * beta1 + fresh * fresh1;
    store_rounded(at, kMean, mean, noise, 1);
    const Floats update = decoupled ? mean * boost1 / divisor : mean * boost1;
    store_weight(at, weight - plus_decay(update, weight, decoupled) * lr, noise);
  }
};

}  // namespace amp::AMP_TARGET
