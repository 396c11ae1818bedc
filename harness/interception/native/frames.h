// Stepping from a stack frame to that of its caller, on x86-64, AArch64 and ppc64le.
//
// A general unwinder takes about a microsecond for each frame, since it decodes the frame's layout
// every time. Here that is a separate step, whose result the caller keeps.
#pragma once
#include <stdbool.h>
#include <stdint.h>

// A function that is waiting for a call to return.
typedef struct {
    uintptr_t address;  // where the call returns to
    uintptr_t stack_pointer, frame_pointer;
} Frame;

// Where a function keeps its caller's registers during one of its calls. The offsets of the saved
// registers are from the caller's stack pointer, which DWARF calls the canonical frame address.
typedef struct {
    bool is_known;
    bool is_from_frame_pointer;    // `size` counts from the frame pointer, not the stack pointer.
    int32_t size, return_address;
    int32_t frame_pointer;         // 0 if the function has not changed that register
} Layout;

// Returns the frame of the function that calls this one. Its address is 0 on other processors.
Frame calling_frame(void);
// Returns the layout of the frame with this return address, from its library's .eh_frame_hdr.
Layout layout_at(uintptr_t address, const uint8_t *frame_index);

// Replaces a frame by its caller's, and returns whether that was possible.
static inline bool step_out(Frame *frame, const Layout *layout) {
    if (!layout->is_known) return false;
#ifdef __powerpc64__
    // Every frame starts with a pointer to its caller's, whose third word is the return address.
    uintptr_t top = *(uintptr_t *)frame->stack_pointer;
    if (top <= frame->stack_pointer) return false;
    frame->address = ((uintptr_t *)top)[2];
#else
    uintptr_t top = layout->is_from_frame_pointer ? frame->frame_pointer : frame->stack_pointer;
    if ((top += layout->size) <= frame->stack_pointer) return false;
    frame->address = *(uintptr_t *)(top + layout->return_address);
    if (layout->frame_pointer) frame->frame_pointer = *(uintptr_t *)(top + layout->frame_pointer);
#endif
#ifdef __aarch64__
    frame->address &= ((uintptr_t)1 << 48) - 1;  // The upper bits may hold a signature.
#endif
    frame->stack_pointer = top;
    return true;
}
