; The queue by which kernels call the host. See calls.py for its other end.
;
; A thread puts one request in the queue, from its own stack, and sleeps until that has
; been answered. So the queue is bounded, and is empty when a kernel ends. No Python runs
; on a kernel's thread, which may be the main one, where a Ctrl-C would land in it.

@calls.lock = internal global [$SYNCHRONISER x i8] zeroinitializer, align 16
@calls.posted = internal global [$SYNCHRONISER x i8] zeroinitializer, align 16
@calls.first = internal global ptr null
@calls.end = internal global ptr @calls.first
@calls.hands = internal global ptr null ; the hired threads that are idle
@calls.watched = internal global i64 0 ; threads that will look at the queue unasked

declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_destroy(ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_timedwait(ptr, ptr, ptr)
declare i32 @pthread_cond_signal(ptr)

define void @open_queue() #0 {
  call i32 @pthread_mutex_init(ptr @calls.lock, ptr null)
  call i32 @pthread_cond_init(ptr @calls.posted, ptr null)
  ret void
}

; Wakes a thread for the first request, if there is one and none is about to look.
define internal i1 @ring() #0 {
entry:
  %first = load i64, ptr @calls.first
  %watched = load atomic i64, ptr @calls.watched seq_cst, align 8
  %some = icmp ne i64 %first, 0
  %unseen = icmp eq i64 %watched, 0
  %due = and i1 %some, %unseen
  br i1 %due, label %waking, label %end
waking:
  call i32 @pthread_cond_signal(ptr @calls.posted)
  br label %end
end:
  ret i1 %due
}

; Waits briefly for a word that is not zero. Waking takes longer than a short callback.
define internal void @linger(ptr %word.p) #0 {
entry:
  %began = call i64 @now()
  br label %look
look:
  %word = load atomic i64, ptr %word.p acquire, align 8
  %time = call i64 @now()
  %waited = sub i64 %time, %began
  %set = icmp ne i64 %word, 0
  %over = icmp sgt i64 %waited, 150000
  %done = or i1 %set, %over
  br i1 %done, label %end, label %yielding
yielding:
  call i32 @sched_yield()
  br label %look
end:
  ret void
}

; Sets a `timespec` to 5 ms from now, by the clock of a condition variable.
define internal void @soon(ptr %time) #0 {
  call i32 @clock_gettime(i32 0, ptr %time)
  %seconds = load i64, ptr %time
  %rest.p = getelementptr i64, ptr %time, i64 1
  %rest = load i64, ptr %rest.p
  %sum = add i64 %rest, 5000000
  %carry = udiv i64 %sum, 1000000000
  %later = add i64 %seconds, %carry
  %fraction = urem i64 %sum, 1000000000
  store i64 %later, ptr %time
  store i64 %fraction, ptr %rest.p
  ret void
}

; Returns whether the job is stopped. It still waits for a callback that is under way.
define i1 @ask(ptr %leader, ptr %line, ptr %message, ptr %members, i64 %lanes, i64 %site, i32 %turn) #0 {
entry:
  %request = alloca [$Request x i8], align 16
  %deadline = alloca [2 x i64]
  %job = $get(%leader, Leader.job)
  %calls = $field(%job, Job.calls)
  $set(%request, Request, abandoned = i64 0, calls = ptr %calls, line = ptr %line)
  $set(%request, Request, message = ptr %message, members = ptr %members, lanes = i64 %lanes)
  $set(%request, Request, site = i64 %site, turn = i32 %turn, answered = i64 0, following = ptr null)
  %bell = $field(%request, Request.bell)
  call i32 @pthread_cond_init(ptr %bell, ptr null)
  call i32 @pthread_mutex_lock(ptr @calls.lock)
  %end = load ptr, ptr @calls.end
  store atomic ptr %request, ptr %end release, align 8
  %link = $field(%request, Request.following)
  store ptr %link, ptr @calls.end
  ; A thread that has to be woken needs this one's core.
  %woken = call i1 @ring()
  br i1 %woken, label %waiting, label %lingering
lingering:
  call i32 @pthread_mutex_unlock(ptr @calls.lock)
  %answered.p = $field(%request, Request.answered)
  call void @linger(ptr %answered.p)
  br label %heeding
waiting:
  call void @soon(ptr %deadline)
  call i32 @pthread_cond_timedwait(ptr %bell, ptr @calls.lock, ptr %deadline)
  call i32 @pthread_mutex_unlock(ptr @calls.lock)
  br label %heeding
heeding:
  %stopped = call i1 @heed(ptr %job)
  %abandoned = zext i1 %stopped to i64
  call i32 @pthread_mutex_lock(ptr @calls.lock)
  $set(%request, Request, abandoned = i64 %abandoned)
  %answered = $get(%request, Request.answered)
  %open = icmp eq i64 %answered, 0
  br i1 %open, label %waiting, label %leaving
leaving:
  call i32 @pthread_mutex_unlock(ptr @calls.lock)
  call i32 @pthread_cond_destroy(ptr %bell)
  ret i1 %stopped
}

; Releases a request, unless it is null. Then waits for one, and takes it from the queue.
; It is one call, since Python may end upon the release, and a thread that then asked for
; the GIL from inside XLA would abort the process.
define ptr @next_request(ptr %answered) #0 {
entry:
  atomicrmw add ptr @calls.watched, i64 1 seq_cst
  %fresh = icmp eq ptr %answered, null
  br i1 %fresh, label %lingering, label %releasing
releasing:
  call void @release(ptr %answered)
  br label %lingering
lingering:
  call void @linger(ptr @calls.first)
  call i32 @pthread_mutex_lock(ptr @calls.lock)
  atomicrmw sub ptr @calls.watched, i64 1 seq_cst
  br label %look
look:
  %request = load ptr, ptr @calls.first
  %none = icmp eq ptr %request, null
  br i1 %none, label %waiting, label %taking
waiting:
  call i32 @pthread_cond_wait(ptr @calls.posted, ptr @calls.lock)
  br label %look
taking:
  %following = $get(%request, Request.following)
  store atomic ptr %following, ptr @calls.first release, align 8
  %last = icmp eq ptr %following, null
  %old = load ptr, ptr @calls.end
  %end = select i1 %last, ptr @calls.first, ptr %old
  store ptr %end, ptr @calls.end
  call i1 @ring()
  call i32 @pthread_mutex_unlock(ptr @calls.lock)
  ret ptr %request
}

; Lets the request's thread go on. The request is gone from then on.
define void @release(ptr %request) #0 {
  %bell = $field(%request, Request.bell)
  call i32 @pthread_mutex_lock(ptr @calls.lock)
  $publish(%request, Request.answered, 1)
  call i32 @pthread_cond_signal(ptr %bell)
  call i32 @pthread_mutex_unlock(ptr @calls.lock)
  ret void
}

; Finds a helper outside XLA's pool, and returns whether it could. A callback may run a
; program that needs the pool, which must not be full of helpers that wait for it.
define internal i1 @hire(ptr %seat) #0 {
entry:
  %thread.p = alloca i64
  call i32 @pthread_mutex_lock(ptr @calls.lock)
  %hand = load ptr, ptr @calls.hands
  %none = icmp eq ptr %hand, null
  br i1 %none, label %starting, label %waking
waking:
  %following = $get(%hand, Request.following)
  store ptr %following, ptr @calls.hands
  $set(%hand, Request, message = ptr %seat)
  %bell = $field(%hand, Request.bell)
  call i32 @pthread_cond_signal(ptr %bell)
  call i32 @pthread_mutex_unlock(ptr @calls.lock)
  ret i1 true
starting:
  call i32 @pthread_mutex_unlock(ptr @calls.lock)
  %status = call i32 @pthread_create(ptr %thread.p, ptr null, ptr @hand, ptr %seat)
  %started = icmp eq i32 %status, 0
  ret i1 %started
}

; A hired thread, which never ends: a new one takes milliseconds to get a core. Between
; two seats, it waits with a request whose message is the next.
define internal void @hand(ptr %first) #0 {
entry:
  %request = alloca [$Request x i8], align 16
  %bell = $field(%request, Request.bell)
  call i32 @pthread_cond_init(ptr %bell, ptr null)
  br label %helping
helping:
  %seat = phi ptr [%first, %entry], [%next, %leaving]
  call void @help(ptr %seat)
  call i32 @pthread_mutex_lock(ptr @calls.lock)
  %others = load ptr, ptr @calls.hands
  $set(%request, Request, message = ptr null, following = ptr %others)
  store ptr %request, ptr @calls.hands
  br label %waiting
waiting:
  call i32 @pthread_cond_wait(ptr %bell, ptr @calls.lock)
  %next = $get(%request, Request.message)
  %none = icmp eq ptr %next, null
  br i1 %none, label %waiting, label %leaving
leaving:
  call i32 @pthread_mutex_unlock(ptr @calls.lock)
  br label %helping
}

define internal i1 @calls_host(ptr %job) #0 {
  %kernel = $get(%job, Job.kernel)
  %calls = $get(%kernel, Kernel.calls_host)
  %some = icmp ne i64 %calls, 0
  ret i1 %some
}
