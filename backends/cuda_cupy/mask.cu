// The cuda-cupy kernel. Needs no header. backend.py puts the MaskArguments struct before it, and
// defines ITEMSIZE, LINE_BYTES, LISTED_ITEMSIZE, the Variant and the fields of a MaskTile.
//
// Each warp takes a run of bitmask words, one per lane and register, and leaves at once if they
// forbid nothing. Otherwise it walks the run in steps, and decides for each 16-byte pack of logits
// whether to skip it, fill it without reading, or blend it.

typedef long long i64;
typedef unsigned int u32;

#if ITEMSIZE == 2
typedef unsigned short Logit;
#elif ITEMSIZE == 4
typedef u32 Logit;
#else
typedef unsigned long long Logit;
#endif

constexpr u32 ALL = ~0u;
constexpr int PACK = 16 / ITEMSIZE;  // logits in a pack
constexpr u32 WHOLE_PACK = (1u << PACK) - 1;
constexpr int STEP_PACKS = STEP_WORDS / PACK;  // for each lane
constexpr int RUN_WORDS = STEP_WORDS * STEPS;
constexpr int RUN_LOGITS = 32 * RUN_WORDS;
constexpr int LANE_WORDS = (RUN_WORDS + 31) / 32;
constexpr int ROWS_AHEAD = 3 * RUN_WORDS;  // Further than the resident warps reach.

__device__ i64 read_index(const Vector& index, const i64* listed, u32 entry, i64 absent) {
  if (index.itemsize == 0) return absent;
  if (index.itemsize == LISTED_ITEMSIZE) return ((const short*)listed)[(u32)index.address + entry];
  const i64 address = index.address + entry * index.stride;
  return index.itemsize == 8 ? __ldg((const i64*)address) : __ldg((const int*)address);
}

// Without this the compiler has to use slower, generic loads and stores.
__device__ char* global(i64 address) { return (char*)__cvta_global_to_generic(address); }

__device__ int clamp_to(i64 value, int most) { return value < 0 ? 0 : value > most ? most : value; }

// The bits of a word at positions from start up to stop, which may lie outside it.
__device__ u32 bits_between(int start, int stop) {
  return __funnelshift_lc(0, ALL, max(start, 0)) & ~__funnelshift_lc(0, ALL, max(stop, 0));
}

// Word `part` of a pack, with -inf in place of each forbidden logit.
__device__ u32 blend(u32 old, u32 fill, u32 forbidden, int part) {
  if (ITEMSIZE > 2) return forbidden >> (4 * part / ITEMSIZE) & 1 ? fill : old;
  const u32 replaced = (forbidden * 0x8001 >> 2 * part & 0x10001) * 0xFFFF;  // A bit for each half.
  return (old & ~replaced) | (fill & replaced);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) mask_logits(
    const __grid_constant__ MaskArguments call) {
  const Arrays& arrays = call.arrays;
  const Geometry& geometry = call.geometry;
  const i64 columns = geometry.columns, vocab_offset = geometry.vocab_offset, fill = geometry.fill;
  const i64 mask_row_stride = geometry.mask_row_stride, column_stride = geometry.column_stride;
  const u32 entry = blockIdx.z * gridDim.y + blockIdx.y, entries = arrays.entries;
  if (entry >= entries) return;
  i64 row = entry, mask_row = entry, words = geometry.words;
  if (!UNINDEXED && (call.rows.itemsize | call.mask_rows.itemsize)) {
    row = read_index(call.rows, call.listed, entry, entry);
    mask_row = read_index(call.mask_rows, call.listed, entry, row);
    if (row < 0 || row >= arrays.logits_rows || mask_row == -1) return;
    if (mask_row < 0 || mask_row >= arrays.bitmask_rows) words = 0;
  }
  const char* mask = global(arrays.bitmask) + mask_row * mask_row_stride;

  const int lane = threadIdx.x % 32;
  const u32 run_number = blockIdx.x * WARPS + threadIdx.x / 32;
  const bool is_dense = BLENDS || ALIGNED || column_stride == ITEMSIZE;
  const i64 stride = BLENDS || ALIGNED ? ITEMSIZE : column_stride;
  char* const row_start = global(arrays.logits) + row * geometry.row_stride;
  u32 forbidden[LANE_WORDS];  // Tokens past the bitmask's end are forbidden too.

#if ALIGNED
  char* const run = row_start + (i64)run_number * (RUN_LOGITS * ITEMSIZE);
  const int first_word = (u32)vocab_offset / 32, own_word = run_number * RUN_WORDS + lane;
  const int governed = (u32)columns / 32 - own_word;
  const int readable = min(governed, (int)words - first_word - own_word);
  const bool has_words = RUN_WORDS >= 32 || lane < RUN_WORDS;
  mask += 4 * (i64)(u32)(first_word + own_word);
#pragma unroll
  for (int i = 0; i < LANE_WORDS; ++i) {
    forbidden[i] = has_words && 32 * i < governed ? ALL : 0;
    if (has_words && 32 * i < readable) forbidden[i] = ~__ldg((const u32*)mask + 32 * i);
  }
#else
  const i64 word_stride = geometry.word_stride;
  const int lead = is_dense ? (int)((i64)row_start & (LINE_BYTES - 1)) / ITEMSIZE : 0;
  const i64 column = (i64)run_number * RUN_LOGITS - lead;
  if (column >= columns) return;
  char* const run = row_start + column * stride;
  const i64 first_word = (vocab_offset + column) >> 5;
  const int shift = (vocab_offset + column) & 31, stop = clamp_to(columns - column, RUN_LOGITS);
  const int words_start = clamp_to(-first_word, RUN_WORDS + 1);
  const int words_stop = clamp_to(words - first_word, RUN_WORDS + 1);
  mask += (first_word + lane) * word_stride;
  auto read = [&](int i) {
    const bool exists = i + lane >= words_start && i + lane < words_stop;
    return exists ? __ldg((const u32*)(mask + i * word_stride)) : 0;
  };
#pragma unroll
  for (int i = 0; i < LANE_WORDS; ++i)
    forbidden[i] = ~__funnelshift_r(read(32 * i), shift ? read(32 * i + 1) : 0, shift);

  if (column < 0 || stop < 32 * 32 * LANE_WORDS) {
    const int start = clamp_to(-column, RUN_LOGITS);
#pragma unroll
    for (int i = 0; i < LANE_WORDS; ++i) {
      const int at = 32 * (32 * i + lane);
      forbidden[i] &= bits_between(start - at, stop - at);
      if (!BLENDS) continue;
      // A pack that sticks out of the row must not be blended.
      const u32 packed = bits_between(((start + PACK - 1) & -PACK) - at, (stop & -PACK) - at);
      for (u32 loose = forbidden[i] & ~packed; loose; loose &= loose - 1)
        ((Logit*)run)[at + __ffs(loose) - 1] = fill;
      forbidden[i] &= packed;
    }
  }
#endif

  u32 any = 0;
#pragma unroll
  for (int i = 0; i < LANE_WORDS; ++i) any |= forbidden[i];
  if (!__any_sync(ALL, any)) {
#if UNINDEXED
    // If a later row is open too, its warps will do little but wait for these words.
    if (entry + ROWS_AHEAD < entries && 8 * lane < RUN_WORDS && 7 * lane < readable) {
      const char* const sector = mask + 28 * lane + ROWS_AHEAD * mask_row_stride;
      asm volatile("prefetch.global.L2 [%0];" ::"l"(sector));
    }
#endif
    return;
  }

  const u32 low = fill, high = ITEMSIZE == 8 ? fill >> 32 : low;
#pragma unroll 1
  for (int word = 0; word < RUN_WORDS; word += STEP_WORDS) {
    // Registers cannot be indexed at run time, so the next word moves to the front.
    if (word > 0 && word % 32 == 0) {
#pragma unroll
      for (int i = 1; i < LANE_WORDS; ++i) forbidden[i - 1] = forbidden[i];
    }
    if (STEPS > 1 && !(__ballot_sync(ALL, forbidden[0]) >> word % 32 & ALL >> (32 - STEP_WORDS)))
      continue;

    char* const first_pack = run + (32 * word + lane * PACK) * stride;
    u32 bits[STEP_PACKS];
    uint4 packs[STEP_PACKS];
#pragma unroll
    for (int i = 0; i < STEP_PACKS; ++i) {  // All the loads go out before the first store.
      const int holder = word % 32 + i * PACK + lane * PACK / 32;
      bits[i] = __shfl_sync(ALL, forbidden[0], holder) >> lane * PACK % 32 & WHOLE_PACK;
      packs[i] = make_uint4(low, high, low, high);
      if (BLENDS && bits[i] && bits[i] != WHOLE_PACK) packs[i] = ((uint4*)first_pack)[32 * i];
    }
#pragma unroll
    for (int i = 0; i < STEP_PACKS; ++i) {
      char* const pack = first_pack + 32 * PACK * i * stride;
      if (BLENDS ? bits[i] != 0 : is_dense && bits[i] == WHOLE_PACK) {
        *(uint4*)pack =
            make_uint4(blend(packs[i].x, low, bits[i], 0), blend(packs[i].y, high, bits[i], 1),
                       blend(packs[i].z, low, bits[i], 2), blend(packs[i].w, high, bits[i], 3));
      } else if (!BLENDS && bits[i]) {
#pragma unroll
        for (int j = 0; j < PACK; ++j)
          if (bits[i] >> j & 1) *(Logit*)(pack + j * stride) = fill;
      }
    }
  }
}
