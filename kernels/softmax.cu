// softmax, log_softmax and cross entropy. x is [outer, n, inner], and a team takes each line of n.

#include "teams.cuh"

template <typename T> struct Line {
  using V = Wide<T>;
  Team team;
  const T* x;
  Index start, inner;
  V peak, total;

  __device__ Line(const T* x, Index inner, Teams teams)
      : team(teams), x(x), start(team.number / inner * teams.length * inner + team.number % inner), inner(inner) {
    peak = team.reduce<V>(Max(), [&](Index i) { return widen(x[at(i)]); });
    total = team.sum<V>([&](Index i) { return exp(widen(x[at(i)]) - peak); });
  }

  __device__ Index at(Index i) const { return start + i * inner; }
  __device__ V probability(Index i) const { return exp(widen(x[at(i)]) - peak) / total; }
  // Subtracting the peak first keeps log(total) from being rounded away beside large values.
  __device__ V logarithm(Index i) const { return (widen(x[at(i)]) - peak) - log(total); }
};

template <typename T> __global__ void softmax_forward(T* y, const T* x, Index inner, Teams teams) {
  Line<T> line(x, inner, teams);
  line.team.each([&](Index i) { y[line.at(i)] = T(line.probability(i)); });
}

template <typename T> __global__ void softmax_backward(T* d_x, const T* grad, const T* x, Index inner, Teams teams) {
  Line<T> line(x, inner, teams);
  Wide<T> mean = line.team.template sum<Wide<T>>([&](Index i) { return line.probability(i) * widen(grad[line.at(i)]); });
  line.team.each([&](Index i) { d_x[line.at(i)] = T(line.probability(i) * (widen(grad[line.at(i)]) - mean)); });
}

template <typename T> __global__ void log_softmax_forward(T* y, const T* x, Index inner, Teams teams) {
  Line<T> line(x, inner, teams);
  line.team.each([&](Index i) { y[line.at(i)] = T(line.logarithm(i)); });
}

template <typename T> __global__ void log_softmax_backward(T* d_x, const T* grad, const T* x, Index inner, Teams teams) {
  Line<T> line(x, inner, teams);
  Wide<T> sum = line.team.template sum<Wide<T>>([&](Index i) { return widen(grad[line.at(i)]); });
  line.team.each([&](Index i) { d_x[line.at(i)] = T(widen(grad[line.at(i)]) - line.probability(i) * sum); });
}

// A negative label is ignored.
template <typename T>
__global__ void cross_entropy_forward(T* losses, const T* logits, const int* labels, Index inner, Teams teams) {
  Line<T> line(logits, inner, teams);
  if (!line.team.leads) return;
  int label = labels[line.team.number];
  losses[line.team.number] = T(label < 0 ? 0 : -line.logarithm(label));
}

// A reduced loss has one upstream value for all lines, and so a `grad_stride` of 0.
template <typename T>
__global__ void cross_entropy_backward(T* d_logits, const T* grad, Index grad_stride, Wide<T> factor, const T* logits,
                                       const int* labels, Index inner, Teams teams) {
  Line<T> line(logits, inner, teams);
  if (!line.team.length) return;
  int label = labels[line.team.number];
  Wide<T> g = factor * widen(grad[line.team.number * grad_stride]);
  line.team.each([&](Index i) { d_logits[line.at(i)] = T(label < 0 ? 0 : g * (line.probability(i) - (i == label))); });
}
