#include "python_frames.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "definitions.h"
#include "libraries.h"
#include "mpi_library.h"

#define FIELD(type, object, offset) (*(type const *)((const char *)(object) + (offset)))

// These offsets are the same in all versions: in any object, in `bytes`, and in `str`.
enum { TYPE = 8, BYTES_LENGTH = 16, BYTES_CONTENT = 32, STRING_HASH = 24 };
enum { NONE = -1, LONGEST_TEXT = 4096, HASHED_LINE_BYTES = 64 };
// From 3.14, the lowest bits of a frame's pointer to its code are flags.
enum { POINTER_FLAGS = 3 };

// The offsets of fields in the structures of one version of CPython 3, on 64-bit processors.
typedef struct {
    int minor_version;
    int frame;          // in PyThreadState: frame, cframe or current_frame
    int current_frame;  // in _PyCFrame, if that lies between the thread and its frame
    int previous, code, instruction;  // in a frame
    int bytecode, first_line, file, name, lines;  // in PyCodeObject
    int instruction_bytes;  // the unit of `instruction`, where it is an index and not a pointer
} Offsets;

static const Offsets versions[] = {
    {9, 24, NONE, 24, 32, 104, NONE, 40, 104, 112, 120, 1},
    {10, 24, NONE, 24, 32, 96, NONE, 40, 104, 112, 120, 2},
    {11, 56, 8, 48, 32, 56, 184, 72, 112, 128, 136},
    {12, 56, 0, 8, 0, 56, 192, 68, 112, 128, 136},
    {13, 72, NONE, 8, 0, 56, 200, 68, 112, 128, 136},
    {14, 72, NONE, 8, 0, 56, 208, 68, 112, 128, 136},
    {15, 72, NONE, 8, 0, 56, 208, 68, 112, 128, 136},
};

// These functions of Python only read, so they need no GIL.
static struct {
    int (*is_initialized)(void);
    const void *(*thread_state)(void);
    int (*line_at)(const void *code, int byte);
    intptr_t (*length)(const void *string);
    uint32_t (*character)(const void *string, intptr_t index);
    const void *code_type;
} python;
static const Offsets *_Atomic offsets;

static void *symbol(const char *name) { return dlsym(RTLD_DEFAULT, name); }

void find_python(void) {
    const char *(*version)(void) = symbol("Py_GetVersion");
    int minor, micro;
    char after;
    // A pre-release has letters after its version. It may have other layouts, as do the builds
    // without a GIL and those for debugging.
    if (offsets || !version || sscanf(version(), "3.%d.%d%c", &minor, &micro, &after) != 3) return;
    if (after != ' ' || symbol("_Py_MergeZeroLocalRefcount") || symbol("_Py_NegativeRefcount") ||
        symbol("PyModule_Create2TraceRefs"))
        return;
    if (!(python.is_initialized = symbol("Py_IsInitialized")) ||
        !(python.thread_state = symbol("PyGILState_GetThisThreadState")) ||
        !(python.line_at = symbol("PyCode_Addr2Line")) ||
        !(python.length = symbol("PyUnicode_GetLength")) ||
        !(python.character = symbol("PyUnicode_ReadChar")) ||
        !(python.code_type = symbol("PyCode_Type")))
        return;
    for (size_t each = 0; each < sizeof versions / sizeof *versions; each++)
        if (versions[each].minor_version == minor) offsets = &versions[each];
}

static const void *code_of(PythonFrame frame) {
    return (const void *)(FIELD(uintptr_t, frame, offsets->code) & ~(uintptr_t)POINTER_FLAGS);
}

// Skips the frames without code, by which the interpreter marks calls from C.
static PythonFrame first_with_code(PythonFrame frame) {
    while (frame && !(code_of(frame) && FIELD(void *, code_of(frame), TYPE) == python.code_type))
        frame = FIELD(PythonFrame, frame, offsets->previous);
    return frame;
}

PythonFrame python_frame(void) {
    // mpi4py finalises MPI after the interpreter has freed its threads' states.
    const void *thread = offsets && python.is_initialized() ? python.thread_state() : NULL;
    PythonFrame frame = thread ? FIELD(PythonFrame, thread, offsets->frame) : NULL;
    if (frame && offsets->current_frame != NONE)
        frame = FIELD(PythonFrame, frame, offsets->current_frame);
    return first_with_code(frame);
}

PythonFrame python_caller(PythonFrame frame) {
    return first_with_code(FIELD(PythonFrame, frame, offsets->previous));
}

// Returns the offset of a frame's instruction in its bytecode.
static int byte_of(PythonFrame frame) {
    if (offsets->bytecode == NONE)
        return FIELD(int, frame, offsets->instruction) * offsets->instruction_bytes;
    return FIELD(char *, frame, offsets->instruction) - (char *)code_of(frame) - offsets->bytecode;
}

static uint64_t mixed_string(uint64_t hash, const void *string) {
    return mixed(mixed(hash, (uintptr_t)string), FIELD(uint64_t, string, STRING_HASH));
}

uint64_t python_instruction(PythonFrame frame) {
    const void *code = code_of(frame), *lines = FIELD(void *, code, offsets->lines);
    uint64_t hash = mixed(mixed(0, (uintptr_t)code), byte_of(frame));
    hash = mixed(hash, FIELD(int, code, offsets->first_line));
    hash = mixed_string(hash, FIELD(void *, code, offsets->name));
    hash = mixed_string(hash, FIELD(void *, code, offsets->file));
    size_t bytes = FIELD(size_t, lines, BYTES_LENGTH), byte = 0;
    for (; byte + 8 <= bytes && byte < HASHED_LINE_BYTES; byte += 8)
        hash = mixed(hash, FIELD(uint64_t, lines, BYTES_CONTENT + byte));
    for (; byte < bytes && byte < HASHED_LINE_BYTES; byte++)
        hash = mixed(hash, FIELD(uint8_t, lines, BYTES_CONTENT + byte));
    return mixed(hash, bytes);
}

// Returns a string of a frame's code as the inside of a JSON string, which the caller frees.
static char *escaped(PythonFrame frame, int offset) {
    const void *string = FIELD(void *, code_of(frame), offset);
    intptr_t length = python.length(string);
    if (length > LONGEST_TEXT) length = LONGEST_TEXT;
    char *json = calloc(length + 1, sizeof "\\ud800\\udc00"), *end = json;
    for (intptr_t index = 0; json && index < length; index++) {
        uint32_t letter = python.character(string, index), excess = letter - 0x10000;
        if (letter >= ' ' && letter <= '~' && letter != '"' && letter != '\\') *end++ = letter;
        else if (letter <= 0xffff) end += sprintf(end, "\\u%04x", letter);
        else end += sprintf(end, "\\u%x\\u%x", 0xd800 + (excess >> 10), 0xdc00 + (excess & 0x3ff));
    }
    return json;
}

bool is_python_library(PythonFrame frame) {
    char *file = escaped(frame, offsets->file);
    // A user's own programs may well be in a directory named mpi4py, too.
    bool is_found = file && (strstr(file, "-packages/mpi4py/") || strstr(file, "<frozen import") ||
                             !strcmp(file, "<shim>"));
    free(file);
    return is_found;
}

void define_python_site(int32_t site, PythonFrame frame) {
    char *function = escaped(frame, offsets->name), *file = escaped(frame, offsets->file);
    int line = python.line_at(code_of(frame), byte_of(frame));
    if (function && file) define("python site", "%d,\"%s\",\"%s\",%d", site, function, file, line);
    free(function), free(file);
}
