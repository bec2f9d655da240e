// Switching between fibers. ucontext does it anywhere, but pays a system call each time.
#pragma once
#include <ucontext.h>

namespace emu {

#ifdef __x86_64__
using Context = void*;  // a stack pointer, with the callee-saved registers on top

[[gnu::naked, gnu::noipa]] inline void jump(Context* from, Context* to) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi);"
      "mov (%rsi), %rsp; pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp;"
      "pop %rax; jmp *%rax");
}

inline void prepare(Context& context, char* stack, unsigned bytes, void (*start)()) {
  void** frame = reinterpret_cast<void**>(stack + bytes) - 8;
  frame[6] = reinterpret_cast<void*>(start);
  context = frame;
}
#else
using Context = ucontext_t;

inline void jump(Context* from, Context* to) { swapcontext(from, to); }

inline void prepare(Context& context, char* stack, unsigned bytes, void (*start)()) {
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = bytes;
  makecontext(&context, start, 0);
}
#endif

}  // namespace emu
