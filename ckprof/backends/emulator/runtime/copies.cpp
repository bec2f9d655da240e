// cp.async, TMA and mbarriers. A copy spoils its target when it starts, and happens as late as
// it may: when it is waited for. So a missing wait always shows.
#include <algorithm>

#include "state.h"

namespace emu {
namespace {

void spoil(Block& block, u32 address, u32 bytes) {
  memset(shared_pointer(block, address, bytes), 0xff, bytes);
  stamp(block, address, bytes, LOADING);
}

void land(char* to, const void* from, u32 bytes, u32 valid) {
  memset(to, 0, bytes);
  if (valid) memcpy(to, from, valid);
}

Block& peer(int rank) {
  if (rank < 0) return *self->block;
  if (u32(rank) >= blocks.size() || !blocks[rank].alive) {
    fail("crash", "signals block %d of its cluster, which has exited or does not exist", rank);
  }
  return blocks[rank];
}

Mbarrier& mbarrier_at(Block& block, u32 address) {
  const auto found = block.mbarriers.find(address);
  if (found == block.mbarriers.end()) fail("wrong", "uses an mbarrier that is not initialised");
  return found->second;
}

void advance(Block& block, Mbarrier& mbarrier) {
  if (mbarrier.missing) return;
  if (!mbarrier.bytes) {
    mbarrier.parity ^= 1;
    mbarrier.missing = mbarrier.arrivals;
    ++block.epoch;
  }
  wake(mbarrier.sleepers);
}

BoxCopy box_copy(const void* encoded, int3 at, u32 shared) {
  const Map& map = *static_cast<const Map*>(encoded);
  if (shared % 128) fail("crash", "gives TMA shared memory that is not aligned to 128 bytes");
  if (at.x * map.element_bytes % 16) fail("crash", "starts a TMA box off a multiple of 16 bytes");
  return {map, at, shared, now++, self->pc};
}

// Calls visit(shared address, global pointer, bytes inside the tensor) for each 16 bytes.
template <class Visit> void each_chunk(const BoxCopy& copy, Visit visit) {
  const Map& map = copy.map;
  const u64 box_bytes = map.box[0] * map.element_bytes, row_bytes = map.extents[0] * map.element_bytes;
  for (u64 line = 0; line < map.box[1]; ++line) {
    const u64 row = copy.at.y + line, batch = copy.at.z;
    for (u64 byte = 0; byte < box_bytes; byte += 16) {
      const u64 column = copy.at.x * map.element_bytes + byte;
      const bool inside = column < row_bytes && row < map.extents[1] && batch < map.extents[2];
      const u32 valid = inside ? std::min<u64>(16, row_bytes - column) : 0;
      char* global = map.first + batch * map.stride_bytes[1] + row * map.stride_bytes[0] + column;
      if (valid) check_global(global, valid, "has TMA move");
      visit(swizzled(copy.shared + line * box_bytes + byte, box_bytes), global, valid);
    }
  }
}

void start_load(const BoxCopy& copy, u32 barrier, u32 ranks) {
  for (int rank = -1; rank < 16; ++rank) {
    if (rank < 0 ? ranks : !(ranks >> rank & 1)) continue;
    Block& block = peer(rank);
    each_chunk(copy, [&](u32 address, const char*, u32) { spoil(block, address, 16); });
    Mbarrier& mbarrier = mbarrier_at(block, barrier);
    mbarrier.loads.push_back(copy);
    wake(mbarrier.sleepers);
  }
}

}  // namespace

void copy_async(u32 to, const void* from, int bytes, int valid) {
  Fiber& fiber = caller();
  if (valid < 0 || valid > bytes) fail("crash", "copies %d valid bytes of %d", valid, bytes);
  if (valid && u64(from) % bytes) fail("crash", "makes a misaligned %d-byte copy", bytes);
  if (valid) check_global(from, valid, "reads");
  touch_shared(fiber, to, bytes, true);
  spoil(*fiber.block, to, bytes);
  fiber.copies.push_back({to, from, bytes, valid, fiber.copy_groups, fiber.pc});
}

void copy_async_commit() { ++self->copy_groups; }

void copy_async_wait(u32 pending) {
  Fiber& fiber = *self;
  auto copy = fiber.copies.begin();
  for (; copy != fiber.copies.end() && copy->group + pending < fiber.copy_groups; ++copy) {
    fiber.pc = copy->pc;
    stamp(*fiber.block, copy->to, copy->bytes, UNFENCED);
    land(touch_shared(fiber, copy->to, copy->bytes, true), copy->from, copy->bytes, copy->valid);
  }
  fiber.copies.erase(fiber.copies.begin(), copy);
}

void mbarrier_init(u32 barrier, int arrivals) {
  Fiber& fiber = caller();
  touch_shared(fiber, barrier, 8, true);
  fiber.block->mbarriers[barrier] = {arrivals, arrivals};
}

void mbarrier_arrive(u32 barrier, int rank, int expected_bytes) {
  caller();
  Block& block = peer(rank);
  Mbarrier& mbarrier = mbarrier_at(block, barrier);
  if (!mbarrier.missing--) fail("wrong", "arrives at an mbarrier whose last phase is not over");
  mbarrier.bytes += expected_bytes;
  advance(block, mbarrier);
}

void mbarrier_wait(u32 barrier, int parity) {
  Fiber& fiber = caller();
  Block& block = *fiber.block;
  for (Mbarrier& mbarrier = mbarrier_at(block, barrier); mbarrier.parity == parity;) {
    if (mbarrier.loads.empty()) {
      mbarrier.sleepers.push_back(&fiber);
      suspend("an mbarrier");
      continue;
    }
    each_chunk(mbarrier.loads.front(), [&](u32 address, const char* from, u32 valid) {
      land(shared_pointer(block, address, 16), from, 16, valid);
      stamp(block, address, 16, now);
      mbarrier.bytes -= 16;
    });
    mbarrier.loads.pop_front();
    advance(block, mbarrier);
  }
}

void store_at(u32 address, int rank, float value, u32 barrier) {
  constexpr unsigned short STRANGER = 0xffff;  // so that it races with every thread of that block
  const u32 pc = caller().pc;
  Block& block = peer(rank);
  memcpy(shared_pointer(block, address, 4), &value, 4);
  block.history[address / 4].write = {block.epoch, 0, pc, STRANGER, 15};
  Mbarrier& mbarrier = mbarrier_at(block, barrier);
  mbarrier.bytes -= 4;
  advance(block, mbarrier);
}

void tma_load(u32 to, const void* map, int3 at, u32 barrier, u32 ranks) {
  caller();
  start_load(box_copy(map, at, to), barrier, ranks);
}

void tma_load(u32 to, const void* from, int bytes, u32 barrier, u32 ranks) {
  if ((to | u64(from) | bytes) % 16) fail("crash", "makes a bulk copy off a multiple of 16 bytes");
  if (bytes <= 128) fail("unsupported", "makes a bulk copy too short to be emulated");
  const Map run = {(char*)from, 1, {u64(bytes), 1, 1}, {}, {u64(bytes), 1}};
  start_load({run, {}, to, now++, caller().pc}, barrier, ranks);
}

void tma_store(const void* map, int3 at, u32 from) {
  Fiber& fiber = caller();
  fiber.stores.push_back(box_copy(map, at, from));
}

void tma_store_wait(u32 pending) {
  for (auto& stores = self->stores; stores.size() > pending; stores.erase(stores.begin())) {
    self->pc = stores[0].pc;
    each_chunk(stores[0], [&](u32 address, char* to, u32 valid) {
      const char* from = read_async(address, stores[0].issued, "TMA store");
      if (valid) memcpy(to, from, 16);  // as an H100 does, even where a row ends within them
    });
  }
}

}  // namespace emu
