// layer_norm, rms_norm and batch_norm. weight and bias may be null.

#include "teams.cuh"

template <typename V> struct Moments {
  V mean, variance;

  __device__ V scale(V eps) const { return 1 / sqrt(variance + eps); }
};

// Two passes: E[x^2] - E[x]^2 cancels when the mean is large. rms_norm takes the mean as 0.
template <typename V, typename Value> __device__ Moments<V> moments_of(const Team& team, bool centred, Value value) {
  V mean = centred ? team.sum<V>(value) / team.length : 0;
  return {mean, team.sum<V>([&](Index i) { return (value(i) - mean) * (value(i) - mean); }) / team.length};
}

// A team per row.
template <typename T>
__global__ void row_norm_forward(T* y, const T* x, const T* weight, const T* bias, bool centred, Wide<T> eps, Teams rows) {
  Team team(rows);
  Index start = team.number * rows.length;
  auto moments = moments_of<Wide<T>>(team, centred, [&](Index i) { return widen(x[start + i]); });
  Wide<T> scale = moments.scale(eps);
  team.each([&](Index i) {
    y[start + i] = T((widen(x[start + i]) - moments.mean) * scale * optional(weight, i, 1) + optional(bias, i, 0));
  });
}

// Also saves each row's mean and scale, for the kernel below.
template <typename T>
__global__ void row_norm_backward(T* d_x, Wide<T>* saved, const T* grad, const T* x, const T* weight, bool centred,
                                  Wide<T> eps, Teams rows) {
  using V = Wide<T>;
  Team team(rows);
  Index start = team.number * rows.length;
  auto moments = moments_of<V>(team, centred, [&](Index i) { return widen(x[start + i]); });
  V scale = moments.scale(eps);
  auto normal = [&](Index i) { return (widen(x[start + i]) - moments.mean) * scale; };
  auto weighted = [&](Index i) { return widen(grad[start + i]) * optional(weight, i, 1); };
  V mean = centred ? team.sum<V>(weighted) / rows.length : 0;
  V along = team.sum<V>([&](Index i) { return weighted(i) * normal(i); }) / rows.length;
  team.each([&](Index i) { d_x[start + i] = T((weighted(i) - mean - normal(i) * along) * scale); });
  if (!team.leads) return;
  saved[2 * team.number] = moments.mean;
  saved[2 * team.number + 1] = scale;
}

// A team per column.
template <typename T>
__global__ void row_norm_backward_weights(T* d_weight, T* d_bias, const Wide<T>* saved, const T* grad, const T* x, Teams columns) {
  Team team(columns);
  Wide<T> for_weight = 0, for_bias = 0;
  team.each([&](Index row) {
    Index at = row * columns.count + team.number;
    for_weight += widen(grad[at]) * ((widen(x[at]) - saved[2 * row]) * saved[2 * row + 1]);
    for_bias += widen(grad[at]);
  });
  for_weight = team.combined(for_weight, Sum());
  for_bias = team.combined(for_bias, Sum());
  if (!team.leads) return;
  d_weight[team.number] = T(for_weight);
  d_bias[team.number] = T(for_bias);
}

// batch_norm's x is [batch, channels, inner]. This is where a team finds its channel's i-th value.
__device__ inline Index in_channel(const Team& team, Index channels, Index inner, Index i) {
  return (i / inner * channels + team.number) * inner + i % inner;
}

template <typename T> __global__ void batch_norm_moments(const T* x, Moments<Wide<T>>* moments, Index inner, Teams channels) {
  Team team(channels);
  auto found = moments_of<Wide<T>>(team, true, [&](Index i) { return widen(x[in_channel(team, channels.count, inner, i)]); });
  if (team.leads) moments[team.number] = found;
}

template <typename T>
__global__ void batch_norm_forward(T* y, const T* x, const Moments<Wide<T>>* moments, const T* weight, const T* bias,
                                   Index channels, Index inner, Wide<T> eps, Index count) {
  map_elements(y, count, [&](Index i) {
    Index c = i / inner % channels;
    return (widen(x[i]) - moments[c].mean) * moments[c].scale(eps) * optional(weight, c, 1) + optional(bias, c, 0);
  });
}

// In training the moments depend on x, which adds two terms to its gradient.
template <typename T>
__global__ void batch_norm_backward(T* d_x, T* d_weight, T* d_bias, const T* grad, const T* x, const Moments<Wide<T>>* moments,
                                    const T* weight, bool training, Index inner, Wide<T> eps, Teams channels) {
  using V = Wide<T>;
  Team team(channels);
  Index c = min(team.number, channels.count - 1);
  V mean = moments[c].mean, scale = moments[c].scale(eps), gain = scale * optional(weight, c, 1), sum = 0, along = 0;
  team.each([&](Index i) {
    Index at = in_channel(team, channels.count, inner, i);
    sum += widen(grad[at]);
    along += widen(grad[at]) * ((widen(x[at]) - mean) * scale);
  });
  sum = team.combined(sum, Sum());
  along = team.combined(along, Sum());
  team.each([&](Index i) {
    Index at = in_channel(team, channels.count, inner, i);
    V through_moments = training ? (sum + (widen(x[at]) - mean) * scale * along) / team.length : 0;
    d_x[at] = T((widen(grad[at]) - through_moments) * gain);
  });
  if (!team.leads) return;
  d_weight[c] = T(along);
  d_bias[c] = T(sum);
}
