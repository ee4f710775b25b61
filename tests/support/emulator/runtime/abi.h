// What a compiled kernel and the scheduler share.
#pragma once

namespace emu {

typedef unsigned int u32;
typedef unsigned long u64;

constexpr u32 kLanes = 32;
constexpr u32 kMaxThreads = 512;
constexpr u32 kRegions = 64;

// A kernel never sees the real address of a buffer or threadgroup array. Its pointers carry a
// region's number in the top bits, so a stray index cannot land in a neighbouring buffer. Region 0
// spans real addresses, for the tables that a kernel declares in the constant address space.
constexpr u32 kRegionShift = 48;

struct Region {
  u64 start;      // the address that the kernel sees
  u64 size;
  char* data;
  u32* stamps;    // of writes and then of reads (races.h); outputs and threadgroup arrays only
};

// Keep in step with `Op` and `Kind` in faults.py.
enum Op : u32 {
  kReturn, kThreadgroupBarrier, kSimdBarrier, kExchange, kMatrix,
  kSum, kProduct, kMax, kMin, kPrefixSum, kAnd, kOr, kXor,
};
enum Kind : u32 {
  kNone, kRead, kWrite, kTrap, kLanesDiverge, kGroupsDiverge, kUnwritten, kPartialMatrix,
  kUnfencedRead, kEarlyWrite, kForeignRead, kTooLong,
};
enum Number : u32 { kFloat, kInt, kUint };
// Traps of our own, numbered after clang's.
enum Trap : u32 { kNegativeRemainder = 100, kNoSuchLane };

// A site is a hash of the call path (32 bits), a Number (4), an Op (4) and a source line (24).
// A barrier has its memory flags in place of the Number.
constexpr u32 kOpShift = 24;
constexpr u32 kNumberShift = 28;

struct Fibre {
  void* ip;
  void* sp;
  void* bp;
  Fibre* next;
  u32 lane;
  u32 cell;  // where this lane's two elements lie in a row-major 8x8 matrix
  u32 index;
  u32 position[3];
};

struct State {
  alignas(64) u64 sites[kLanes];
  u32 in[kLanes], out[kLanes];
  float a[64], b[64], c[64], d[64];
  Fibre* current;
  u32 grid[3], nominal_size[3], groups[3], group[3], size[3];
};

// Saves no registers: the clobber list makes the compiler spill just the live ones. A jump, unlike
// a call and return, keeps the branch predictor right, as the next lane resumes at the same place.
__attribute__((always_inline)) inline Fibre* pass_on(Fibre* self) {
  asm volatile(
      "leaq 1f(%%rip), %%rax\n"
      "movq %%rax, 0(%0)\n"
      "movq %%rsp, 8(%0)\n"
      "movq %%rbp, 16(%0)\n"
      "movq 24(%0), %0\n"
      "movq 8(%0), %%rsp\n"
      "movq 16(%0), %%rbp\n"
      "jmpq *0(%0)\n"
      "1:"
      : "+D"(self)
      :
      : "rax", "rbx", "rcx", "rdx", "rsi", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15",
        "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10",
        "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "cc", "memory");
  return self;
}

}  // namespace emu

#pragma GCC visibility push(hidden)
extern "C" {
extern emu::State emu_state;
[[noreturn]] __attribute__((cold)) void emu_fault(
    emu::u64 kind, emu::u64 site, emu::u64 address, emu::u64 size, emu::u64 alignment);
// Checks and stamps an access to a region that has stamps.
void emu_stamp(
    emu::u64 kind, emu::u64 site, emu::u64 address, emu::u64 size);
}
#pragma GCC visibility pop
