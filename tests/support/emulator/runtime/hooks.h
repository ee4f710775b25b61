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
    emu::u64 kind, emu::u64 site, emu::u64 address, emu::u64 size, emu::u64 alignment) {
  const emu::Region& region = emu_regions[(address >> emu::kRegionShift) % emu::kRegions];
  const emu::u64 offset = address - region.start;
  const bool outside = (offset | (region.size - size - offset)) >> 63;
  if (outside || (address & (alignment - 1))) emu_fault(kind, site, address, size, alignment);
  if (kind == emu::kWrite) {
    if (!region.written) emu_fault(kind, site, address, size, alignment);
    __builtin_memset(region.written + offset, 1, size);
  }
  return region.data + offset;
}

}
#pragma GCC visibility pop

namespace emu {

// Returns once every lane has arrived and the scheduler has carried out the operation.
EMU_INLINE Fibre* arrive(Op op, Number number = kFloat) {
  Fibre* self = emu_state.current;
  emu_state.sites[self->lane] = emu_site() | op << kOpShift | number << kNumberShift;
  return emu_state.current = pass_on(self);
}

}  // namespace emu
