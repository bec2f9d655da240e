// Sums the parts of paged.cuh. Each warp works alone: it takes one share for up to 16 query heads of one KV head, and
// streams its keys and values through STAGES buffers. Neighbouring warps take the other heads, and so read the same pages.
#include "paged.cuh"
#include "scan.cuh"
#include "warp.cuh"

constexpr int STAGE_BYTES = 2 * STEP_KEYS * PITCH, WARP_BYTES = 16 * PITCH + STAGES * STAGE_BYTES;
static_assert(STEP_KEYS <= 32, "a lane looks up each key's page");

DEVICE int steps_of(const Paged& p, int sequence) { return sequence < p.batch ? ceil_div(min(p.length(sequence), p.window), STEP_KEYS) : 0; }

// The steps that are left of a share.
struct Cursor {
  int sequence, step, left;

  DEVICE static Cursor of(const Paged& p, int share, int shares) {
    const int lane = threadIdx.x % 32;
    int total = 0;
    for (int sequence = lane; sequence < p.batch; sequence += 32) total += steps_of(p, sequence);
    total = __shfl_sync(ALL_LANES, running_sum(total), 31);
    const int each = ceil_div(total, shares), left = min(each, total - share * each);
    int ahead = share * each;
    for (int base = 0; left > 0; base += 32) {
      const int own = steps_of(p, base + lane), so_far = running_sum(own);
      if (const u32 past = __ballot_sync(ALL_LANES, ahead < so_far)) {
        const int owner = __ffs(past) - 1;
        return {base + owner, __shfl_sync(ALL_LANES, ahead - so_far + own, owner), left};
      }
      ahead -= __shfl_sync(ALL_LANES, so_far, 31);
    }
    return {};
  }
};

struct Stream {
  const Paged& p;
  const Input *k, *v;  // at this warp's KV head
  const int* table;    // of its sequence
  int first, end;      // keys

  // Returns the place in the cache of this lane's key, or -1. A page that the cache lacks reads as zeros.
  DEVICE int look_up(int step) const {
    const int key = first + step * STEP_KEYS + threadIdx.x % 32 % STEP_KEYS;
    if (key >= end) return -1;
    const int page = table[p.page_size.quotient(key)];
    return u32(page) < p.pages ? page * p.page_size.value + p.page_size.remainder(key) : -1;
  }

  DEVICE void fetch(u32 stage, int own_place) const {
    auto rows_of = [&](const Input* cache) {
      return [=, stride = i64(p.kv_heads) * HEAD_DIM](int row) {
        const int place = __shfl_sync(ALL_LANES, own_place, row % 32);
        return place < 0 ? nullptr : cache + place * stride;
      };
    };
    fetch_rows<STEP_KEYS, 32, true>(stage, k, rows_of(k));
    fetch_rows<STEP_KEYS, 32, true>(stage + STEP_KEYS * PITCH, v, rows_of(v));
  }
};

DEVICE void attend(WarpAttention<STEP_KEYS>& warp, const Stream& stream, u32 queries) {
  const u32 stages = queries + 16 * PITCH;
  const int steps = ceil_div(stream.end - stream.first, STEP_KEYS);
  int places[STAGES];
#pragma unroll
  for (int step = 0; step < STAGES; ++step) places[step] = stream.look_up(step);
#pragma unroll
  for (int step = 0; step < STAGES - 1; ++step) {
    if (step < steps) stream.fetch(stages + step * STAGE_BYTES, places[step]);
    copy_async_commit();
  }
  int next_place = places[STAGES - 1];  // is looked up a step ahead, which hides that load
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const int ahead = step + STAGES - 1, left = stream.end - stream.first - step * STEP_KEYS;
    if (ahead < steps) stream.fetch(stages + ahead % STAGES * STAGE_BYTES, next_place);
    copy_async_commit();
    next_place = stream.look_up(ahead + 1);
    copy_async_wait<STAGES - 1>();
    __syncwarp();
    const u32 keys = stages + step % STAGES * STAGE_BYTES;
    warp.score(queries, keys);
    warp.weigh<false>(0, stream.p.scoring, {left < STEP_KEYS, {}, {left, left}});
    warp.add_values(keys + STEP_KEYS * PITCH);
    __syncwarp();
  }
}

DEVICE void store_parts(const WarpAttention<STEP_KEYS>& warp, Part* parts, int count) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = warp.softmax[0].total(half);
    if (8 * half + lane / 4 >= count) continue;
    Part& part = parts[8 * half + lane / 4];
#pragma unroll
    for (int j = 0; j < HEAD_DIM / 8; ++j) {
      const float pair[2] = {warp.outputs[0][4 * j + 2 * half], warp.outputs[0][4 * j + 2 * half + 1]};
      store(part.outputs + 8 * j + lane % 4 * 2, pack<float>(pair));
    }
    if (lane % 4 == 0) {
      part.largest = warp.softmax[0].largest[half];
      part.sum = sum;
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) attention_decode(const Input* q, const Input* k, const Input* v, const Paged p, int shares) {
  extern __shared__ __align__(128) u8 shared[];
  const int group = p.heads / p.kv_heads, cuts = ceil_div(group, 16), worker = blockIdx.x * WARPS + threadIdx.x / 32;
  const int share = worker / (p.kv_heads * cuts), kv_head = worker / cuts % p.kv_heads;
  const int head = kv_head * group + worker % cuts * 16, count = min(16, group - worker % cuts * 16);
  const u32 queries = __cvta_generic_to_shared(shared) + threadIdx.x / 32 * WARP_BYTES;
  if (share >= shares) return;

#pragma unroll 1
  for (Cursor at = Cursor::of(p, share, shares); at.left > 0; ++at.sequence, at.step = 0) {
    const int whole = steps_of(p, at.sequence), steps = min(whole - at.step, at.left), length = p.length(at.sequence);
    if (!steps) continue;
    const int first = max(0, length - p.window) + at.step * STEP_KEYS;
    const Input* own = q + (i64(at.sequence) * p.heads + head) * HEAD_DIM;
    fetch_rows<16, 32>(queries, own, HEAD_DIM, count, q);
    WarpAttention<STEP_KEYS> warp;
    const int* table = p.page_table + i64(at.sequence) * p.table_width;
    attend(warp, {p, k + kv_head * HEAD_DIM, v + kv_head * HEAD_DIM, table, first, min(length, first + steps * STEP_KEYS)}, queries);
    store_parts(warp, &p.part(share, at.sequence, head), count);
    if (head == 0 && threadIdx.x % 32 == 0) {
      if (at.step == 0) p.shares[at.sequence].first = share;
      if (at.step + steps == whole) p.shares[at.sequence].last = share;
    }
    at.left -= steps;
  }
}
