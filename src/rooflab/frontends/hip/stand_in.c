// The libamdhip64 that a program gets under rooflab. It sends each call to `server.py`, and does what the reply asks.
//
// It relies on the x86-64 calling convention: every argument of HIP's is one or two 64-bit words, in registers and then
// on the stack. So one prototype fits all the functions. `toolchain.py` writes names.h from HIP's own header.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <hip/hip_runtime_api.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "names.h"

typedef uint64_t word;
enum { WORDS = 16, RETURN = 0, MAP, UNMAP, START_CALLING };
struct request { char name[96]; word thread, words[WORDS]; };
struct reply { word order, words[4]; };

static pthread_mutex_t turn = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static int server = -1;
static pid_t connected_as;

static void give_up(const char *why) {
  fprintf(stderr, "rooflab's HIP runtime: %s\n", why);
  _exit(2);
}

// A forked child makes a connection of its own.
static void connect_once(void) {
  if (connected_as == getpid()) return;
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  const char *path = getenv("ROOFLAB_HIP_SOCKET");
  if (!path) give_up("there is no GPU here; run this program with `rooflab emulate PROGRAM`");
  strncpy(address.sun_path, path, sizeof address.sun_path - 1);
  if (server >= 0) close(server);
  server = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  if (connect(server, (struct sockaddr *)&address, sizeof address)) give_up(strerror(errno));
  connected_as = getpid();
}

static struct reply exchange(const char *name, const word *words) {
  struct request request = {.thread = gettid()};
  struct reply reply;
  ssize_t size;
  strncpy(request.name, name, sizeof request.name - 1);
  memcpy(request.words, words, sizeof request.words);
  while ((size = send(server, &request, sizeof request, MSG_NOSIGNAL)) < 0 && errno == EINTR) {}
  if (size > 0)
    while ((size = recv(server, &reply, sizeof reply, 0)) < 0 && errno == EINTR) {}
  if (size != sizeof reply) _exit(2);  // The server has ended the run, and says why.
  return reply;
}

// Pinned and managed memory is a part of a file that the server maps too, at the address that kernels use.
static word map_shared(word address, word size, word offset) {
  int file = open(getenv("ROOFLAB_HIP_MEMORY"), O_RDWR | O_CLOEXEC);
  void *mapped = mmap((void *)address, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED_NOREPLACE, file, offset);
  close(file);
  return mapped != (void *)address;
}

// A stream's host functions run in a thread of their own, as HIP's do. The server reaches it through these two pipes.
static int to_caller[2], from_caller[2];
static __thread int is_caller;

static void tell_server(const char *name) {
  struct request request = {};
  strncpy(request.name, name, sizeof request.name - 1);
  fflush(stdout);
  write(from_caller[1], &request, sizeof request);
}

static void *call_functions(void *unused) {
  is_caller = 1;
  for (word given[4];;) {
    ssize_t size = read(to_caller[0], given, sizeof given);
    if (size < 0 && errno == EINTR) continue;
    if (size != sizeof given) return 0;
    ((void (*)(word, word, word))given[0])(given[1], given[2], given[3]);
    tell_server("done");
  }
}

static word start_calling(void) {
  pthread_t thread;
  return pipe2(to_caller, O_CLOEXEC) || pipe2(from_caller, O_CLOEXEC) || pthread_create(&thread, 0, call_functions, 0);
}

// In a torch script the server is this very process. Once it has ended, there is no device.
static int is_served_here;
static word (*serve_here)(const char *, const word *);

void rooflab_serve_here(word (*serve)(const char *, const word *)) {
  is_served_here = 1;
  serve_here = serve;
}

// The host has no memory at the GPU's addresses. After any other fault, the instruction meets the earlier handler.
static struct sigaction earlier_handler;

static void on_fault(int signal, siginfo_t *fault, void *context) {
  word address = (word)fault->si_addr;
  if (fault->si_code == SEGV_MAPERR && address >> 32 && serve_here)
    if (serve_here("host_access", (word[WORDS]){address}) == 1) return;
  sigaction(SIGSEGV, &earlier_handler, 0);
  if (fault->si_code <= 0) raise(SIGSEGV);  // It was sent, so no instruction will repeat it.
}

void rooflab_catch_faults(int catches) {
  static int depth;
  struct sigaction handler = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO};
  if (catches && !depth++) sigaction(SIGSEGV, &handler, &earlier_handler);
  if (!catches && !--depth) sigaction(SIGSEGV, &earlier_handler, 0);
}

static word forward(const char *name, const word *words) {
  if (is_served_here) return serve_here ? serve_here(name, words) : hipErrorNoDevice;
  if (is_caller) return tell_server(name), hipErrorNotSupported;
  pthread_mutex_lock(&turn);
  connect_once();
  fflush(stdout);  // So that it comes before what a kernel prints, and is not lost if the run is ended.
  struct reply reply = exchange(name, words);
  while (reply.order != RETURN) {
    word *given = reply.words, failed = 0;
    if (reply.order == MAP) failed = map_shared(given[0], given[1], given[2]);
    if (reply.order == UNMAP) failed = munmap((void *)given[0], given[1]);
    if (reply.order == START_CALLING) failed = start_calling();
    reply = exchange("done", (word[WORDS]){failed, to_caller[1], from_caller[0]});
  }
  pthread_mutex_unlock(&turn);
  return reply.words[0];
}

#define PARAMETERS \
  word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k, word l, word m, word n, word o, word p
#define FORWARD(name, symbol) \
  word forward_##symbol(PARAMETERS) __asm__(#symbol); \
  word forward_##symbol(PARAMETERS) { return forward(#name, (word[WORDS]){a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p}); }
FUNCTIONS(FORWARD)

word rooflab_ask(const char *question, const void *about) { return forward(question, (word[WORDS]){(word)about}); }

// The rest need the header's names and layouts.

static word property(const char *name) { return forward("property", (word[WORDS]){(word)name}); }

static hipError_t ask_properties(hipDeviceProp_t *properties, int device) {
  memset(properties, 0, sizeof *properties);
  memset(&properties->arch, 255, sizeof properties->arch);
  properties->arch.hasDynamicParallelism = properties->arch.hasSurfaceFuncs = 0;
#define SET(field) properties->field = property(#field);
  PROPERTIES(SET)
  forward("hipDeviceGetName", (word[WORDS]){(word)properties->name, sizeof properties->name, device});
  return forward("target_name", (word[WORDS]){(word)properties->gcnArchName});
}

// Each field takes a call, and programs ask again and again. A torch script may change to another GPU.
hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int device) {
  static __thread hipDeviceProp_t known;
  hipError_t status = forward("check_query", (word[WORDS]){(word)properties, device});
  if (!status && (is_served_here || !known.gcnArchName[0])) status = ask_properties(&known, device);
  if (!status) *properties = known;
  return status;
}

hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t attribute, int device) {
  const char *name = "";
#define NAME_ATTRIBUTE(each) if (attribute == hipDeviceAttribute##each) name = #each;
  ATTRIBUTES(NAME_ATTRIBUTE)
  return forward("attribute", (word[WORDS]){(word)value, (word)name, device});
}

const char *hipGetErrorName(hipError_t error) {
#define NAME_ERROR(each) if (error == each) return #each;
  ERRORS(NAME_ERROR)
  return "hipErrorUnknown";
}

const char *hiprtcGetErrorString(int error) {
  return error == 0 ? "HIPRTC_SUCCESS" : error == 6 ? "HIPRTC_ERROR_COMPILATION" : "HIPRTC_ERROR_INVALID_INPUT";
}

const char *hipGetErrorString(hipError_t error) { return error ? hipGetErrorName(error) : "no error"; }
