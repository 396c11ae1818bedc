// The formats are in the Linux Standard Base ("Exception Frames") and in section 6.4 of DWARF 5. A
// frame whose description is unusual gets no layout, and is not stepped over.
#include "frames.h"

#include <string.h>

__attribute__((noinline)) Frame calling_frame(void) {
    // Clang's __builtin_dwarf_cfa is not the caller's stack pointer on AArch64.
#if defined(__x86_64__) || (defined(__aarch64__) && !defined(__clang__))
    return (Frame){(uintptr_t)__builtin_return_address(0), (uintptr_t)__builtin_dwarf_cfa(),
                   *(uintptr_t *)__builtin_frame_address(0)};
#elif defined(__powerpc64__)
    return (Frame){(uintptr_t)__builtin_return_address(0),
                   *(uintptr_t *)__builtin_frame_address(0)};
#else
    return (Frame){0};
#endif
}

#ifdef __powerpc64__
Layout layout_at(uintptr_t address, const uint8_t *frame_index) { return (Layout){true}; }
#else

// DWARF's numbers for the registers.
#ifdef __aarch64__
enum { FRAME_POINTER = 29, RETURN_ADDRESS = 30, STACK_POINTER = 31 };
#else
enum { FRAME_POINTER = 6, STACK_POINTER = 7, RETURN_ADDRESS = 16 };
#endif

// The instructions that describe a frame. The last three have an operand in their low six bits.
enum {
    NOP, ADVANCE_LOC1 = 2, ADVANCE_LOC2, ADVANCE_LOC4, OFFSET_EXTENDED, RESTORE_EXTENDED,
    REMEMBER_STATE = 10, RESTORE_STATE, DEF_CFA, DEF_CFA_REGISTER, DEF_CFA_OFFSET,
    OFFSET_EXTENDED_SF = 0x11, NEGATE_RA_STATE = 0x2d, GNU_ARGS_SIZE,
    ADVANCE_LOC = 0x40, OFFSET = 0x80, RESTORE = 0xc0,
};
enum { MAX_REMEMBERED = 8, RELATIVE_INT32 = 0x1b };

typedef const uint8_t *Cursor;

// The state of decoding a function's description.
typedef struct {
    uintptr_t address, wanted;  // Decoding stops when `address` reaches `wanted`.
    int64_t code_factor, data_factor;
    Layout layout, initial, remembered[MAX_REMEMBERED];
    int depth;
} Decoder;

static int64_t take_leb128(Cursor *next, bool is_signed) {
    uint64_t value = 0, shift = 0;
    do value |= (uint64_t)(**next & 0x7f) << shift % 64, shift += 7;
    while (*(*next)++ & 0x80);
    return is_signed && shift < 64 && (*next)[-1] & 0x40 ? value | ~(uint64_t)0 << shift : value;
}

static uint64_t take_unsigned(Cursor *next) { return take_leb128(next, false); }

static uint32_t take_bytes(Cursor *next, size_t count) {
    uint32_t value = 0;
    memcpy(&value, *next, count), *next += count;
    return value;
}

static void set_saved(Layout *layout, uint64_t saved_register, int32_t offset) {
    if (saved_register == RETURN_ADDRESS) layout->return_address = offset;
    if (saved_register == FRAME_POINTER) layout->frame_pointer = offset;
}

static void restore_saved(Decoder *decoder, uint64_t saved_register) {
    const Layout *initial = &decoder->initial;
    set_saved(&decoder->layout, saved_register,
              saved_register == RETURN_ADDRESS ? initial->return_address : initial->frame_pointer);
}

static void set_base(Layout *layout, uint64_t base_register) {
    layout->is_from_frame_pointer = base_register == FRAME_POINTER;
    layout->is_known = layout->is_from_frame_pointer || base_register == STACK_POINTER;
}

// Applies one instruction. Returns false if it is not one that is known here.
static bool apply(Decoder *decoder, Cursor *next) {
    Layout *layout = &decoder->layout;
    int code = *(*next)++;
    uint64_t operand = code & 0x3f;
    switch (code = code & 0xc0 ?: code) {
    case ADVANCE_LOC1: case ADVANCE_LOC2: case ADVANCE_LOC4:
        operand = take_bytes(next, 1 << (code - ADVANCE_LOC1));
        __attribute__((fallthrough));
    case ADVANCE_LOC:
        return decoder->address += operand * decoder->code_factor, true;
    case OFFSET_EXTENDED: case OFFSET_EXTENDED_SF:
        operand = take_unsigned(next);
        __attribute__((fallthrough));
    case OFFSET:
        set_saved(layout, operand,
                  take_leb128(next, code == OFFSET_EXTENDED_SF) * decoder->data_factor);
        return true;
    case RESTORE_EXTENDED: return restore_saved(decoder, take_unsigned(next)), true;
    case RESTORE: return restore_saved(decoder, operand), true;
    case REMEMBER_STATE:
        if (decoder->depth == MAX_REMEMBERED) return false;
        return decoder->remembered[decoder->depth++] = *layout, true;
    case RESTORE_STATE:
        if (!decoder->depth) return false;
        return *layout = decoder->remembered[--decoder->depth], true;
    case DEF_CFA:
        set_base(layout, take_unsigned(next));
        __attribute__((fallthrough));
    case DEF_CFA_OFFSET: return layout->size = take_unsigned(next), true;
    case DEF_CFA_REGISTER: return set_base(layout, take_unsigned(next)), true;
    case GNU_ARGS_SIZE: return take_unsigned(next), true;
    default: return code == NOP || code == NEGATE_RA_STATE;
    }
}

static bool apply_all(Decoder *decoder, Cursor next, Cursor end) {
    while (next < end && decoder->address < decoder->wanted)
        if (!apply(decoder, &next)) return false;
    return true;
}

// Decodes a common information entry (CIE), which several functions share.
static bool decode_common(Decoder *decoder, Cursor next) {
    uint32_t length = take_bytes(&next, 4);
    Cursor end = next + length;
    int version = next[4];
    const char *augmentation = (const char *)next + 5;
    size_t letters = strlen(augmentation);
    if (version != 1 || *augmentation != 'z' || augmentation[letters - 1] != 'R') return false;
    next += 5 + letters + 1;
    decoder->code_factor = take_unsigned(&next), decoder->data_factor = take_leb128(&next, true);
    if (*next++ != RETURN_ADDRESS) return false;
    uint64_t augmentation_bytes = take_unsigned(&next);
    next += augmentation_bytes;
    // The last byte of the augmentation, for its R, says how the functions' addresses are encoded.
    return next[-1] == RELATIVE_INT32 && apply_all(decoder, next, end);
}

Layout layout_at(uintptr_t address, const uint8_t *frame_index) {
    // After this header, the index has sorted pairs of offsets: of a function, and of its entry.
    static const uint8_t usual_header[] = {1, RELATIVE_INT32, 0x03, 0x3b};
    if (!frame_index || memcmp(frame_index, usual_header, sizeof usual_header)) return (Layout){0};
    const int32_t *pairs = (const int32_t *)frame_index + 3;
    uint32_t before = 0;  // the number of functions that start before the address
    for (uint32_t limit = pairs[-1]; before < limit;) {
        uint32_t middle = (before + limit) / 2;
        if ((uintptr_t)frame_index + pairs[2 * middle] < address) before = middle + 1;
        else limit = middle;
    }
    if (!before) return (Layout){0};

    Decoder decoder = {(uintptr_t)frame_index + pairs[2 * before - 2], address};
    Cursor next = frame_index + pairs[2 * before - 1];
    uint32_t length = take_bytes(&next, 4);
    Cursor end = next + length, common = next;
    common -= take_bytes(&next, 4);
    if (length == UINT32_MAX || !decode_common(&decoder, common)) return (Layout){0};
    next += 4;  // Skip the function's address, which the index has too.
    if (address - decoder.address > take_bytes(&next, 4)) return (Layout){0};
    uint64_t augmentation_bytes = take_unsigned(&next);
    decoder.initial = decoder.layout;
    bool is_decoded = apply_all(&decoder, next + augmentation_bytes, end);
    return is_decoded && decoder.layout.return_address ? decoder.layout : (Layout){0};
}
#endif
