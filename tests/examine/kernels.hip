// Kernels that no Triton would make. They use clang's builtins, so they compile without HIP's headers.
#define KERNEL extern "C" __attribute__((global)) void
#define DEVICE __attribute__((device))
#define SHARED __attribute__((shared))
#define X __builtin_amdgcn_workitem_id_x()
#define Y __builtin_amdgcn_workitem_id_y()
#define Z __builtin_amdgcn_workitem_id_z()
#define INDEX (__builtin_amdgcn_workgroup_id_x() * __builtin_amdgcn_workgroup_size_x() + X)
#define BARRIER                                            \
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup"); \
    __builtin_amdgcn_s_barrier();                          \
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup")

KERNEL positions(int* out) {
    int width = __builtin_amdgcn_workgroup_size_x(), height = __builtin_amdgcn_workgroup_size_y();
    int block = __builtin_amdgcn_workgroup_id_z() * __builtin_amdgcn_workgroup_size_z();
    out[((block + Z) * height + Y) * width + X] = 10000 * (block + Z) + 100 * Y + X;
}

KERNEL reverse(int* data, int synchronise) {
    SHARED int fixed[128];
    extern SHARED int dynamic[];
    fixed[X] = data[X];
    dynamic[X] = 1000 * data[X];  // dynamic store
    if (synchronise) { BARRIER; }
    data[X] = fixed[127 - X] + dynamic[127 - X];
}

KERNEL one_variable(int* out, int scale) {
    SHARED int shared;
    shared = X / 64 * scale;  // every wave stores
    BARRIER;
    out[X] = shared;
}

// Every wave accesses one variable at each step. `skipped` is the number of the barrier that is left out.
KERNEL count(int* out, int skipped) {
    SHARED int total;
    total = 0;
    if (skipped != 1) { BARRIER; }
    __hip_atomic_fetch_add(&total, 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
    if (skipped != 2) { BARRIER; }
    int seen = total;
    if (skipped != 3) { BARRIER; }
    if (X % 32 == 0) total = seen + 1;
    BARRIER;
    out[X] = total;
}

// No card has an atomic on one byte, so the compiler writes a load and a compare-and-swap loop.
KERNEL count_in_bytes(int* out, int synchronise) {
    SHARED unsigned char totals[4];
    if (X < 4) totals[X] = 0;
    BARRIER;
    __hip_atomic_fetch_add(&totals[X % 4], 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
    if (synchronise) { BARRIER; }
    out[X] = totals[X % 4];
}

KERNEL votes(unsigned long* out, const int* data) {
    out[X] = __builtin_amdgcn_ballot_w64(data[X] > 0);
}

KERNEL across(int* out) {
    out[X] = __builtin_amdgcn_ds_bpermute(4 * (X ^ 33), X);
}

__attribute__((constant)) int primes[8] = {2, 3, 5, 7, 11, 13, 17, 19};

DEVICE __attribute__((noinline)) int prime(int n) { return primes[n & 7]; }

DEVICE __attribute__((noinline)) int twice_prime(int n) { return prime(n) + prime(n + 8); }

KERNEL calls(int* out) { out[X] = twice_prime(X) + 1; }

DEVICE __attribute__((noinline)) int square(int n) { return n * n; }

DEVICE __attribute__((noinline)) int negate(int n) { return -n; }

DEVICE int (*table[2])(int) = {square, negate};

KERNEL pointers(int* out) { out[INDEX] = table[__builtin_amdgcn_workgroup_id_x()](X); }

KERNEL chosen_by_data(int* data) { data[X] = table[data[X]](X); }

DEVICE __attribute__((noinline)) void set(int* at) { *at = 1; }

DEVICE __attribute__((noinline)) void clear(int* at) { *at = 0; }

KERNEL either_call(int* out, const int* flag, int set_at, int clear_at) {
    if (*flag) set(out + set_at);
    else clear(out + clear_at);
}

DEVICE int tickets;

KERNEL take_ticket(int* out, int atomically) {
    if (X > 0) return;
    if (atomically) out[INDEX] = __hip_atomic_fetch_add(&tickets, 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
    else out[INDEX] = tickets++;
}

struct Pair { float* from; float* to; };

KERNEL copy(Pair pair, int stride) {
    float value = pair.from[INDEX * stride];  // copy load
    pair.to[INDEX] = value;  // copy store
}

KERNEL sum_to_length(const float* row, const int* length, float* out) {
    float sum = 0;
    for (int at = 0; at < *length; at++) sum += row[at];
    out[X] = sum;
}

KERNEL row_sums(const float* rows, float* out, int length) {
    float sum = 0;
    for (int at = X; at < length; at += 256) sum += rows[(long)__builtin_amdgcn_workgroup_id_x() * length + at];
    out[INDEX] = sum;
}

KERNEL rank_narrow(int* out, const int* data) {
    unsigned lane = X % 64;
    out[X] = __builtin_popcountl(__builtin_amdgcn_ballot_w64(data[X] > 0) & ((1u << lane % 32) - 1));
}

KERNEL rank_wide(int* out, const int* data) {
    out[X] = __builtin_popcountl(__builtin_amdgcn_ballot_w64(data[X] > 0) & ((1ul << X % 64) - 1));
}

KERNEL count_in_lds(int* out, const int* bins) {
    SHARED int counts[32];
    counts[X] = 0;
    BARRIER;
    counts[bins[X]] += 1;
    BARRIER;
    out[X] = counts[X];
}

KERNEL in_one_wave(int* out) {
    SHARED volatile int part[64];
    part[X] = X;
    part[X + 32] = 0;
    for (int step = 16; step; step /= 2) part[X] = part[X] + part[X + step];
    out[X] = part[0];
}

DEVICE __attribute__((noinline)) void add_to(int* where, int amount) { __atomic_fetch_add(where, amount, __ATOMIC_RELAXED); }

DEVICE __attribute__((noinline)) int exchange(int* where, int value) {
    int old = *where;
    *where = value;
    return old;
}

KERNEL anywhere(int* out) {
    SHARED int shared[64];
    int own = 1;
    shared[X] = 2;
    int old = exchange(X % 3 == 0 ? &own : X % 3 == 1 ? shared + X : out + X, 100);
    add_to(X % 2 ? shared + X : out + X, 1000);
    out[X + 64] = old + own + shared[X];
}

KERNEL marks(int* out, const int* marks) {
    int seen[80] = {}, count = 0;
    for (int k = 0; k < 8; ++k) seen[marks[8 * X + k]] = 1;  // marked
    for (int k = 0; k < marks[0]; ++k) count += seen[k];
    out[X] = count;
}

KERNEL block_sum(const int* x, int* total, int n, int zeroes) {
    SHARED int part[128];
    if (X < n) part[X] = x[X];
    else if (zeroes) part[X] = 0;
    BARRIER;
    for (int half = 64; half > 0; half /= 2) {
        if (X < half) part[X] += part[X + half];  // tree
        BARRIER;
    }
    if (X == 0) *total = part[0];
}

KERNEL stack_array(const int* x, int* out, int n, int as_index) {
    int local[64];
    for (int i = 0; i < n; ++i) local[i] = x[i];
    int value = local[x[X] & 63];  // stack read
    out[X] = as_index ? x[value & 63] : value + 1;
}

KERNEL flagged(int* out, int writers) {
    SHARED short flags[64];
    if (X < writers) flags[X] = 7;
    BARRIER;
    if (flags[63 - X] == 7) out[X] = 1;  // flag read
}

struct Padded { char tag; int value; };

KERNEL padded(const int* x, int* out) {
    SHARED Padded first[64], second[64];
    first[X].tag = x[X];
    first[X].value = x[X];
    BARRIER;
    __builtin_memcpy(&second[X], &first[63 - X], sizeof(Padded));
    BARRIER;
    out[X] = x[second[63 - X].tag] + second[63 - X].value;
}

KERNEL through_pointer(int* out, int in_lds, int writes) {
    SHARED int shared[64];
    int own;
    int* where = X % 2 == in_lds ? shared + X : &own;
    if (X || writes) exchange(where, 5);
    out[X] = exchange(where, 6) + 1;
}
