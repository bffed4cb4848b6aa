// On Windows, the calling thread switches to this fiber to work in the pool on a large stack. runtime.py declares the same structure.
#define ABI __attribute__((ms_abi))

struct fiber {
  ABI void (*work)(void *pool, long jobs);
  void *pool;
  ABI void (*switch_to)(void *fiber);
  void *caller;
  long jobs;
};

// A fiber that returned would end its thread.
ABI void NAME(volatile struct fiber *fiber) {
  for (;;) {
    fiber->work(fiber->pool, fiber->jobs);
    fiber->switch_to(fiber->caller);
  }
}
