/* Jobs whose true demand, hot set, tasks and reads are known. Sizes are MiB, times are milliseconds. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MIB (1L << 20)
#define PAGE 4096

static char **words;
static long number(int index) { return atol(words[index]); }
static void rest(long ms) { usleep(ms * 1000); }
static void wait_for_all(void) { while (wait(NULL) > 0) {} }

static void require(int condition, const char *what) {
    if (!condition) { perror(what); exit(70); }
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void touch(volatile char *block, long mib) {
    for (long at = 0; at < mib * MIB; at += PAGE) block[at] |= 1;
}

static char *fill(long mib, int sharing) {
    char *block = mmap(NULL, mib * MIB, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
    require(block != MAP_FAILED, "mmap");
    madvise(block, mib * MIB, MADV_NOHUGEPAGE);
    touch(block, mib);
    return block;
}

static void *read_one_mib(void *unused) {
    char buffer[PAGE * 4];
    int zero = open("/dev/zero", O_RDONLY);
    for (long done = 0; done < MIB; done += sizeof buffer) require(read(zero, buffer, sizeof buffer) > 0, "read");
    close(zero);
    return unused;
}

/* hold SIZE TIME */
static void hold(void) { fill(number(2), MAP_PRIVATE); rest(number(3)); }

/* populate SIZE TIME: has the kernel fill it all within one system call */
static void populate(void) {
    char *block = mmap(NULL, number(2) * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    require(block != MAP_FAILED, "mmap");
    touch(block, number(2));
    rest(number(3));
}

/* noisy SIZE TIME PERCENT: holds memory of which so much of each page is random, and so does not compress */
static void noisy(void) {
    unsigned long state = 1;
    for (long held = 0; held < number(2); held++) {
        unsigned long *block = (unsigned long *)fill(1, MAP_PRIVATE);
        for (long page = 0, words = PAGE / 8 * number(4) / 100; page < MIB / PAGE; page++, block += PAGE / 8)
            for (long at = 0; at < words; at++) {
                state ^= state << 13, state ^= state >> 7, state ^= state << 17;
                block[at] = state;
            }
    }
    rest(number(3));
}

/* pinned SIZE TIME: memory that cannot go to swap */
static void pinned(void) {
    require(mlockall(MCL_FUTURE | MCL_ONFAULT) == 0, "mlockall");
    hold();
}

/* reserve SIZE TIME: address space that is never touched */
static void reserve(void) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    require(mmap(NULL, number(2) * MIB, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED, "mmap");
    rest(number(3));
}

/* share SIZE TIME PROCESSES: all touch one shared block */
static void share(void) {
    char *block = fill(number(2), MAP_SHARED);
    for (int others = number(4) - 1; others > 0 && fork() > 0; others--) {}
    touch(block, number(2));
    rest(number(3));
    wait_for_all();
}

/* grow SIZE TIME PROCESSES: each takes its part a MiB at a time, with TIME between, and then holds it a while */
static void grow(void) {
    for (int others = number(4) - 1; others > 0 && fork() > 0; others--) {}
    for (long held = 0; held < number(2) / number(4); held++) { fill(1, MAP_PRIVATE); rest(number(3)); }
    rest(3000);
    int status;
    while (wait(&status) > 0) if (status) exit(1);
}

/* stream SIZE FILE: reads the file, and then walks a mapping of it */
static void stream(void) {
    char *block = fill(number(2), MAP_PRIVATE);
    int file = open(words[3], O_RDONLY);
    struct stat status;
    require(file >= 0 && fstat(file, &status) == 0, words[3]);
    while (read(file, block, MIB) > 0) {}
    volatile char *mapped = mmap(NULL, status.st_size, PROT_READ, MAP_SHARED, file, 0);
    for (long at = 0; at < status.st_size; at += PAGE) block[0] += mapped[at];
    rest(1200);
}

/* spike SIZE TIME EXTRA: takes EXTRA for an instant, halfway */
static void spike(void) {
    fill(number(2), MAP_PRIVATE);
    rest(number(3) / 2);
    munmap(fill(number(4), MAP_PRIVATE), number(4) * MIB);
    rest(number(3) / 2);
}

/* paced SIZE TIME HOT ROUNDS: fills SIZE, and loops over the last HOT of it with TIME between rounds */
static void paced(void) {
    char *hot = fill(number(2), MAP_PRIVATE) + (number(2) - number(4)) * MIB;
    for (long round = 0; round < number(5); round++) { touch(hot, number(4)); rest(number(3)); }
}

/* phases SIZE TIME ROUNDS: fills one half and loops over it, and then does the same with the other */
static void phases(void) {
    for (int phase = 0; phase < 2; phase++) {
        char *block = fill(number(2) / 2, MAP_PRIVATE);
        for (long round = 0; round < number(4) / 2; round++) { touch(block, number(2) / 2); rest(number(3)); }
    }
}

/* busy SIZE ROUNDS: loops over all of it without rest, and prints the seconds of each round */
static void busy(void) {
    char *block = fill(number(2), MAP_PRIVATE);
    for (long round = 0; round < number(3); round++) {
        double start = now();
        touch(block, number(2));
        printf("%.6f\n", now() - start);
        fflush(stdout);
    }
}

/* readers PROCESSES THREADS: the main thread and THREADS more of each process read 1 MiB */
static void readers(void) {
    pthread_t threads[64];
    for (int others = number(2) - 1; others > 0 && fork() > 0; others--) {}
    for (int n = 0; n < number(3); n++) pthread_create(&threads[n], NULL, read_one_mib, NULL);
    read_one_mib(NULL);
    for (int n = 0; n < number(3); n++) pthread_join(threads[n], NULL);
    wait_for_all();
}

static void *exec_a_reader(void *unused) {
    execl(words[0], words[0], "readers", "2", "0", NULL);
    return unused;
}

static void *outlive_the_main_thread(void *unused) {
    rest(300);
    if (fork() == 0) { read_one_mib(NULL); _exit(0); }
    wait_for_all();
    return read_one_mib(unused);
}

/* awkward: an orphan, a daemon, an exec by a thread and a main thread that leaves first; 10 tasks read 6 MiB */
static void awkward(void) {
    pthread_t thread;
    if (fork() == 0) {
        if (fork() == 0) { rest(1500); read_one_mib(NULL); }
        _exit(0);
    }
    if (fork() == 0) { setsid(); close(1); close(2); read_one_mib(NULL); rest(6000); _exit(0); }
    if (fork() == 0) { pthread_create(&thread, NULL, exec_a_reader, NULL); pause(); }
    if (fork() == 0) { pthread_create(&thread, NULL, outlive_the_main_thread, NULL); pthread_exit(NULL); }
    rest(700);
}

/* storm COUNT [PROGRAM]: short processes, one after another; with no PROGRAM they only exit */
static void storm(void) {
    for (long n = 0; n < number(2); n++) {
        pid_t child = fork();
        if (child == 0) { if (words[3]) execv(words[3], words + 3); _exit(0); }
        if (child < 0) { printf("%ld\n", n); exit(1); }
        waitpid(child, NULL, 0);
    }
}

static void *leave(void *unused) { return unused; }

/* threads COUNT: short threads, one after another */
static void threads(void) {
    pthread_t thread;
    for (long n = 0; n < number(2); n++) { pthread_create(&thread, NULL, leave, NULL); pthread_join(thread, NULL); }
}

/* crowd COUNT: prints how many processes it could have at once */
static void crowd(void) {
    long count = 1;
    for (pid_t child; count < number(2) && (child = fork()) >= 0; count++) if (child == 0) { rest(1500); _exit(0); }
    printf("%ld\n", count);
    wait_for_all();
}

/* direct SIZE FILE: prints the seconds that it took to read past the page cache */
static void direct(void) {
    char *block = fill(1, MAP_PRIVATE);
    int file = open(words[3], O_RDONLY | O_DIRECT);
    double start = now();
    for (long n = 0; n < number(2) * 8; n++) require(read(file, block, MIB / 8) == MIB / 8, "read");
    printf("%.3f\n", now() - start);
}

int main(int count, char **arguments) {
#define MODE(name) {#name, name}
    struct { const char *name; void (*run)(void); } modes[] = {
        MODE(hold), MODE(reserve), MODE(share), MODE(grow), MODE(stream), MODE(spike), MODE(paced), MODE(busy),
        MODE(readers), MODE(awkward), MODE(storm), MODE(threads), MODE(crowd), MODE(direct), MODE(phases),
        MODE(pinned), MODE(noisy), MODE(populate),
    };
    words = arguments;
    for (unsigned n = 0; count > 1 && n < sizeof modes / sizeof *modes; n++) {
        if (strcmp(arguments[1], modes[n].name) == 0) { modes[n].run(); return 0; }
    }
    return 64;
}
