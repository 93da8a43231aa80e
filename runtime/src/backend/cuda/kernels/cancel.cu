// Deciding whether a program's changes are cancelled. Each kernel runs on one thread.

__global__ void start_report(Signals* signals, volatile Report* report, const volatile Report* previous,
                             u32 known) {
    await_previous_kernel();
    u32 cancelled = previous ? previous->cancelled : known;
    if (cancelled == SKIPPED) cancelled = NOT_CANCELLED;
    signals->report = report;
    signals->cancelled = cancelled;
    report->cancelled = cancelled;
}

enum Check { FAIL, SKIP, RANKS, UNMET };

__global__ void check(const double* numbers, u32 check, u32 unmet, Signals* signals, u32 tag) {
    await_previous_kernel();
    double first = *numbers;
    if (check == UNMET) {
        if (first != 0) signals->cancel(BAD_INDEX, tag, false, 0, 0, unmet);
        return;
    }
    if (fabs(first) < infinity()) return;
    Cancelled why = check == SKIP ? SKIPPED : NON_FINITE;
    if (check == RANKS) why = first != first ? BAD_INDEX : first > 0 ? SKIPPED : NON_FINITE;
    signals->cancel(why, tag, check == RANKS);
}

__global__ void cancellation(double* numbers, const Signals* signals) {
    await_previous_kernel();
    if (signals->cancelled == SKIPPED) *numbers = infinity();
    if (signals->cancelled == NON_FINITE) *numbers = -infinity();
    if (signals->cancelled == BAD_INDEX) *numbers = __uint_as_float(0x7fc00000u);
}
