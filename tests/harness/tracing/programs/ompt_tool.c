// A program's own OMPT tool, which prints the number of parallel regions that it was told of.
#include <omp-tools.h>
#include <stdio.h>

static _Atomic int regions;

static void count_region(void) { regions++; }

static int start(ompt_function_lookup_t look_up, int device, ompt_data_t *data) {
    ompt_set_callback_t set_callback = (ompt_set_callback_t)look_up("ompt_set_callback");
    return set_callback(ompt_callback_parallel_begin, count_region) == ompt_set_always;
}

static void end(ompt_data_t *data) { printf("regions %d\n", regions); }

ompt_start_tool_result_t *ompt_start_tool(unsigned version, const char *runtime) {
    static ompt_start_tool_result_t tool = {start, end};
    return &tool;
}
