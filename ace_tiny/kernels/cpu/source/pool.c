// Threads take tickets for the jobs of one kernel. The caller takes them too and waits only for jobs that were taken,
// so a helper that is asleep or has lost its core holds nobody up. runtime.py declares the same structure.
#define GET(field) __atomic_load_n(&pool->field, __ATOMIC_ACQUIRE)
#define FOUR(f, i) f(i), f(i + 1), f(i + 2), f(i + 3)
#define ALL(f) FOUR(f, 0), FOUR(f, 4), FOUR(f, 8), FOUR(f, 12), FOUR(f, 16)
#define TYPE(i) long
#define ARGUMENT(i) (i == pool->job_slot ? ticket - pool->first : pool->arguments[i])
#define PATIENCE 2000  // yields, about a millisecond, after which an idle helper goes to sleep
#ifdef WINDOWS_ABI
#define ABI __attribute__((ms_abi))
#else
#define ABI
#endif

struct pool {
  long next, done, end, first, job_slot, arguments[20];
  ABI void (*kernel)(ALL(TYPE));
  ABI int (*yield)(void);
};

// With jobs > 0, publish them and return when all are done. With 0, help until there has been no work for a while.
ABI void NAME(struct pool *pool, long jobs) {
  if (jobs) {
    pool->first = pool->end;
    __atomic_store_n(&pool->end, pool->first + jobs, __ATOMIC_RELEASE);
  }
  for (long idle = 0; jobs ? GET(done) < pool->end : idle < PATIENCE;) {
    long ticket = GET(next);
    if (ticket >= GET(end)) {
      pool->yield();
      idle++;
    } else if (__atomic_compare_exchange_n(&pool->next, &ticket, ticket + 1, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) {
      pool->kernel(ALL(ARGUMENT));
      __atomic_fetch_add(&pool->done, 1, __ATOMIC_RELEASE);
      idle = 0;
    }
  }
}
