// The kernel's side of the runtime. instrument.py inserts the calls to the emu_ functions.
#pragma once

#include "abi.h"

#define EMU_INLINE inline __attribute__((always_inline))

#pragma GCC visibility push(hidden)
extern "C" {

// Constant during a launch; saying so lets the optimiser keep entries in registers.
extern const emu::Region emu_regions[emu::kRegions];

// Placeholders, replaced by the caller's site and by the address of a threadgroup array.
emu::u64 emu_site();
emu::u64 emu_threadgroup(emu::u64 index, emu::u64 size);

__attribute__((always_inline)) char* emu_access(
    emu::u64 kind, emu::u64 site, emu::u64 address, emu::u64 size, emu::u64 alignment,
    bool in_threadgroup) {
  const emu::Region& region = emu_regions[(address >> emu::kRegionShift) % emu::kRegions];
  const emu::u64 offset = address - region.start;
  const bool outside = (offset | (region.size - size - offset)) >> 63;
  if (outside || (address & (alignment - 1))) emu_fault(kind, site, address, size, alignment);
  const bool stamped = in_threadgroup || kind == emu::kWrite;
  if (stamped && !region.stamps) emu_fault(kind, site, address, size, alignment);
  // A read of device memory is nearly always of an input, which has no stamps.
  if (stamped || __builtin_expect(region.stamps != nullptr, 0)) emu_stamp(kind, site, address, size);
  return region.data + offset;
}

// Metal leaves % undefined if either operand is negative (specification 3.1).
__attribute__((always_inline)) void emu_remainder(emu::u64 site, bool negative) {
  if (negative) emu_fault(emu::kTrap, site, emu::kNegativeRemainder, 0, 0);
}

}
#pragma GCC visibility pop

namespace emu {

// Returns once every lane has arrived and the scheduler has carried out the operation. `detail` is
// a Number or memory flags. Lanes that differ in `uniform` count as divergent.
EMU_INLINE Fibre* arrive(Op op, u32 detail = 0, u64 uniform = 0) {
  Fibre* self = emu_state.current;
  emu_state.sites[self->lane] =
      (emu_site() ^ uniform << 32) | op << kOpShift | detail << kNumberShift;
  return emu_state.current = pass_on(self);
}

}  // namespace emu
