// One element of keys or values. mx.quantize packs BITS-bit codes end to end, lowest bit first, and
// gives each SHARING of them a scale and a bias.
//
// The pointers' types are left open, because MLX puts a small input in another address space.
#if QUANTIZED
template <int BITS, int SHARING, typename Codes, typename Scales>
inline float element(Codes codes, Scales scales, Scales biases, size_t at) {
  const size_t word = at * BITS / 32;
  const uint shift = uint(at * BITS % 32);
  uint code = codes[word] >> shift;
  if (shift + BITS > 32) code |= codes[word + 1] << (32 - shift);
  return float(code & ((1u << BITS) - 1)) * float(scales[at / SHARING]) + float(biases[at / SHARING]);
}
#define ELEMENT element<BITS, SHARING>
#else
#define ELEMENT(pages, scales, biases, at) float(pages[at])
#endif
