// The state of the one launch that is running. `executor.py` mirrors the structures that cross to Python.
#pragma once
#include <setjmp.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "lanes.h"

enum Kind { PLAIN, COLLECTIVE, BRANCH, BARRIER, EXIT };
enum Problem {
    OUTSIDE, MISALIGNED, SHARED_OUTSIDE, DIVERGENT, ENDLESS,  // these end the launch
    UNWRITTEN, IN_FLIGHT, SHARED_RACE, WARP_RACE, PROGRAM_RACE, LANE_RACE, STALE, EARLY,
};
enum Access { NONE, READ, WRITTEN };
enum { REGION_BITS = 44, SECTOR_BITS = 5, MOST_FAULTS = 64, MOST_WARPS = 32 };

typedef struct { Operation *run; const u32 *x; s32 guard, target; u32 negated, kind; } Instruction;

// A tensor. The kernel sees it at `address`, far from every other. `earlier` is how the launches that a dependent one
// overlaps with use it. If traffic is counted, `visitors` has the last program to read each sector, and to write it.
typedef struct {
    char *data;
    u64 address, size;
    u32 watched, earlier, read, written, *visitors;
    u64 sectors, visits;
} Region;
typedef struct { u64 address; u32 problem, pc, other_pc, thread, program[3], count; } Fault;

typedef struct {
    const Instruction *code;
    const char *constants;
    const u64 *parameters;
    Region *regions;
    u8 *reached;
    u64 seed, executed;
    u32 region_count, constant_bytes, frame_bytes, shared_bytes, local_bytes;
    u32 warps, grid[3], global_grain, shared_grain, fault_count;
    u32 waited;  // whether some program waited for the earlier launches before it let the dependent ones go
    Fault faults[MOST_FAULTS];
} Launch;

// What is known of 2^grain bytes. An epoch is a stretch of one program between barriers; 0 is never.
typedef struct {
    u32 written, writers, write_pc, serial;
    u32 read, readers, read_pc;
    u32 foreign_read, foreign_readers, foreign_pc;  // the last read by an earlier program than `read`'s
    u32 releases;
    u16 in_flight, strong;
} Cell;

static Launch *launch;
static jmp_buf ending;
static u32 program[3], warp, pc, epoch, first_epoch, serial;

static void report(int problem, int lane, u64 address, u32 other_pc) {
    Fault *fault = launch->faults, *end = fault + launch->fault_count;
    while (fault < end && (fault->problem != problem || fault->pc != pc)) fault++;
    if (fault < end) {
        fault->count++;
    } else if (launch->fault_count < MOST_FAULTS - (problem > ENDLESS)) {
        *end = (Fault){address, problem, pc, other_pc, 32 * warp + lane, {program[0], program[1], program[2]}, 1};
        launch->fault_count++;
    }
    if (problem <= ENDLESS) longjmp(ending, 1);
}

#define LIST(Type) struct { Type *items; u32 count, room; }
#define APPEND(list, ...) do { \
    if ((list).count == (list).room) \
        (list).items = realloc((list).items, ((list).room = 2 * (list).room + 64) * sizeof *(list).items); \
    (list).items[(list).count++] = __VA_ARGS__; \
} while (0)
