// The part of Metal that our kernels use, for a C++ compiler. Each thread is a coroutine.
//
// A simdgroup runs alone as far as its next barrier, so a missing barrier spoils the result on every
// run. Each index into a buffer is checked, and threadgroup memory starts out as NaN.
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

typedef unsigned int uint;
typedef _Float16 float16_t;
struct uint3 { uint x, y, z; };
enum class mem_flags { mem_threadgroup };

struct bfloat16_t {
  uint16_t bits;
  explicit bfloat16_t(float x) {
    uint32_t word;
    memcpy(&word, &x, 4);
    bits = (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  operator float() const {
    uint32_t word = uint32_t(bits) << 16;
    float x;
    memcpy(&x, &word, 4);
    return x;
  }
};

namespace shim {
constexpr uint LANES = 32, MOST_THREADS = 1024, STACK = 1 << 16, SHARED_BYTES = 32 << 10;
enum Stop { unstarted, at_sum, at_barrier, finished };
struct Thread { jmp_buf place; Stop stop; float value; };

static Thread threads[MOST_THREADS], *current;
static char stacks[MOST_THREADS][STACK], memory[SHARED_BYTES];
static size_t claimed[MOST_THREADS];
static jmp_buf scheduler, caller;
static const char* fault;
static void (*kernel)();
static uint thread_index_in_simdgroup, simdgroup_index_in_threadgroup;
static uint3 threadgroup_position_in_grid, thread_position_in_grid;

static void require(bool holds, const char* otherwise) {
  if (!holds) fault = otherwise, _longjmp(caller, 1);
}

template <typename T>
struct Buffer {
  T* data;
  size_t size;
  T& operator[](long index) const {
    require(size_t(index) < size, "an index is out of bounds");
    return data[index];
  }
};

// Every thread declares the same arrays in the same order, and so finds them in the same place.
template <typename T>
Buffer<T> shared(size_t size) {
  size_t& used = claimed[current - threads];
  T* data = (T*)(memory + used);
  require((used += size * sizeof(T)) <= SHARED_BYTES, "too much threadgroup memory");
  return {data, size};
}

static void pause(Stop stop) {
  current->stop = stop;
  if (!_setjmp(current->place)) _longjmp(scheduler, 1);
}

static void start() { kernel(), pause(finished); }

static __attribute__((noinline)) void resume(uint index) {
  current = threads + index;
  if (_setjmp(scheduler)) return;
  if (current->stop != unstarted) _longjmp(current->place, 1);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[index], context.uc_stack.ss_size = STACK;
  makecontext(&context, start, 0);
  setcontext(&context);
}

static Stop run_simdgroup(uint simd, uint width) {
  Thread* lanes = threads + simd * LANES;
  simdgroup_index_in_threadgroup = simd;
  do {
    float sum = 0;
    for (uint lane = 0; lane < LANES; lane++) {
      thread_index_in_simdgroup = lane;
      thread_position_in_grid = threadgroup_position_in_grid;
      thread_position_in_grid.x = thread_position_in_grid.x * width + simd * LANES + lane;
      resume(simd * LANES + lane);
      require(lanes[lane].stop == lanes->stop, "the lanes of a simdgroup part ways");
      sum += lanes[lane].value;
    }
    for (uint lane = 0; lane < LANES; lane++) lanes[lane].value = sum;
  } while (lanes->stop == at_sum);
  return lanes->stop;
}

static void run_threadgroup(uint width, bool backward) {
  memset(memory, 0xff, SHARED_BYTES);
  for (uint i = 0; i < width; i++) threads[i].stop = unstarted, claimed[i] = 0;
  const uint simds = width / LANES;
  for (Stop stop = unstarted; stop != finished;) {
    for (uint i = 0; i < simds; i++) {
      const Stop own = run_simdgroup(backward ? simds - 1 - i : i, width);
      require(i == 0 || own == stop, "a simdgroup misses a barrier");
      stop = own;
    }
  }
}

// Threadgroups are whole simdgroups along x. Returns what went wrong, if anything did.
static const char* dispatch(void (*body)(), const uint* grid, uint width, bool backward) {
  kernel = body;
  if (_setjmp(caller)) return fault;
  require(width % LANES == 0 && width <= MOST_THREADS && grid[0] % width == 0, "a bad grid");
  for (uint z = 0; z < grid[2]; z++)
    for (uint y = 0; y < grid[1]; y++)
      for (uint x = 0; x < grid[0] / width; x++) {
        threadgroup_position_in_grid = {x, y, z};
        run_threadgroup(width, backward);
      }
  return nullptr;
}
}  // namespace shim

inline float max(float a, float b) { return a > b ? a : b; }
inline void threadgroup_barrier(mem_flags) { shim::pause(shim::at_barrier); }
inline float simd_sum(float x) {
  shim::current->value = x;
  shim::pause(shim::at_sum);
  return shim::current->value;
}

#define device
