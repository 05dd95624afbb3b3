/* A stand-in for NVIDIA's driver and libraries, which shows XLA two H100s.
 *
 * Their memory is the host's, and their streams do everything at once. A kernel that
 * came as PTX goes to `on_launch`. XLA's own come as machine code, and are skipped.
 * `check.py` adds a function that does nothing, and succeeds, for every other name.
 */
#define _GNU_SOURCE
#include <assert.h>
#include <cuda.h>
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define DEVICES 2
#define PAGE ((size_t)2 << 20)
#define DO(statements) { statements; return 0; }

typedef struct { char *image; int is_ptx, device; } Module;
typedef struct { Module *module; int parameters; } Function;
typedef struct { struct Work **nodes; size_t count; } Graph;
typedef struct { Graph *capture; } Stream;
typedef struct Work {
  enum { NOTHING, LAUNCH, COPY, FILL, GRAPH } kind;
  Function *function;
  unsigned blocks, threads, value, width;
  CUdeviceptr *arguments, to, from;
  size_t count;
  Graph *graph;
} Work;

void (*on_launch)(const char *ptx, unsigned blocks, unsigned threads,
                  CUdeviceptr *arguments, int count, int device, int in_graph);
static __thread int device;

/* Work */

static void perform(Work *w, int in_graph) {
  Module *module = w->kind == LAUNCH ? w->function->module : NULL;
  if (module && module->is_ptx)
    on_launch(module->image, w->blocks, w->threads, w->arguments,
              w->function->parameters, module->device, in_graph);
  if (w->kind == COPY) memmove((void *)w->to, (void *)w->from, w->count);
  for (size_t k = 0; w->kind == FILL && k < w->count; k++)
    memcpy((char *)w->to + k * w->width, &w->value, w->width);
  for (size_t k = 0; w->kind == GRAPH && k < w->graph->count; k++)
    perform(w->graph->nodes[k], 1);
}

static CUgraphNode add(void *to, Work work) {
  Graph *graph = to;
  graph->nodes = realloc(graph->nodes, (graph->count + 1) * sizeof(Work *));
  return (void *)(graph->nodes[graph->count++] =
                      memcpy(malloc(sizeof work), &work, sizeof work));
}

/* The default streams are small numbers. */
static Graph *capture_of(CUstream s) {
  return (size_t)s > 16 ? ((Stream *)s)->capture : NULL;
}

static void submit(CUstream s, Work work) {
  if (capture_of(s)) add(capture_of(s), work);
  else perform(&work, 0);
}

static Work launch(CUfunction f, unsigned blocks, unsigned threads, void **given) {
  Work work = {LAUNCH, (Function *)f, blocks, threads};
  work.arguments = calloc(work.function->parameters, sizeof(CUdeviceptr));
  for (int k = 0; k < work.function->parameters; k++)
    work.arguments[k] = *(CUdeviceptr *)given[k];
  return work;
}

/* From Hopper on, XLA starts its own kernels early, and they wait for their operands.
 * Ours would not wait. */
static void start_early(Work *work, int is_early) {
  assert(!(is_early && work->kind == LAUNCH && work->function->module->is_ptx));
}

#define KERNEL(p) launch((p)->func, (p)->gridDimX, (p)->blockDimX, (p)->kernelParams)
#define COPYING(t, f, n) (Work){COPY, .to = (size_t)(t), .from = (size_t)(f), .count = n}
#define FILLING(t, x, w, n) (Work){FILL, .to = t, .value = x, .width = w, .count = n}
#define MEMCPY(p) COPYING((p)->dstDevice, (p)->srcDevice, (p)->WidthInBytes)
#define MEMSET(p) FILLING((p)->dst, (p)->value, (p)->elementSize, (p)->width)

static Work child(CUgraph original) {
  Graph *graph = (Graph *)original, *copy = calloc(1, sizeof(Graph));
  for (size_t k = 0; k < graph->count; k++) add(copy, *graph->nodes[k]);
  return (Work){GRAPH, .graph = copy};
}

static Work any_node(CUgraphNodeParams *p) {
  switch (p->type) {
    case CU_GRAPH_NODE_TYPE_KERNEL: return KERNEL(&p->kernel);
    case CU_GRAPH_NODE_TYPE_MEMCPY: return MEMCPY(&p->memcpy.copyParams);
    case CU_GRAPH_NODE_TYPE_MEMSET: return MEMSET(&p->memset);
    case CU_GRAPH_NODE_TYPE_GRAPH: return (Work){GRAPH, .graph = (Graph *)p->graph.graph};
    case CU_GRAPH_NODE_TYPE_EMPTY: return (Work){NOTHING};
    default: abort();
  }
}

/* Devices */

CUresult cuDeviceGetAttribute(int *x, CUdevice_attribute name, CUdevice d) {
#define IS(attribute, value) case CU_DEVICE_ATTRIBUTE_##attribute: DO(*x = value)
  switch (name) {
    IS(COMPUTE_CAPABILITY_MAJOR, 9) IS(MULTIPROCESSOR_COUNT, 132) IS(WARP_SIZE, 32)
    IS(MAX_BLOCK_DIM_X, 1024) IS(MAX_BLOCK_DIM_Y, 1024) IS(MAX_BLOCK_DIM_Z, 64)
    IS(MAX_GRID_DIM_X, 0x7fffffff) IS(MAX_GRID_DIM_Y, 65535) IS(MAX_GRID_DIM_Z, 65535)
    IS(MAX_THREADS_PER_BLOCK, 1024) IS(MAX_THREADS_PER_MULTIPROCESSOR, 2048)
    IS(MAX_REGISTERS_PER_BLOCK, 65536) IS(MAX_REGISTERS_PER_MULTIPROCESSOR, 65536)
    IS(MAX_SHARED_MEMORY_PER_BLOCK, 49152) IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 232448)
    IS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 233472) IS(L2_CACHE_SIZE, 50 << 20)
    IS(MAX_BLOCKS_PER_MULTIPROCESSOR, 32) IS(GLOBAL_MEMORY_BUS_WIDTH, 5120)
    IS(CLOCK_RATE, 1980000) IS(MEMORY_CLOCK_RATE, 2619000)
    IS(UNIFIED_ADDRESSING, 1) IS(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1)
    default: DO(*x = 0)
  }
}

#define CONTEXT(d) ((CUcontext)(size_t)(4096 + (d)))
CUresult cuDriverGetVersion(int *x) DO(*x = CUDA_VERSION)
CUresult cuDeviceGetCount(int *x) DO(*x = DEVICES)
CUresult cuDeviceGet(CUdevice *x, int k) DO(*x = k)
CUresult cuDeviceGetName(char *x, int n, CUdevice d) DO(strcpy(x, "H100 (stand-in)"))
CUresult cuDeviceGetPCIBusId(char *x, int n, CUdevice d) DO(sprintf(x, "0000:0%d:00.0", d))
CUresult cuDeviceTotalMem(size_t *x, CUdevice d) DO(*x = (size_t)8 << 30)
CUresult cuMemGetInfo(size_t *x, size_t *y) DO(*x = *y = (size_t)8 << 30)
CUresult cuDeviceCanAccessPeer(int *x, CUdevice a, CUdevice b) DO(*x = 1)
CUresult cuDevicePrimaryCtxGetState(CUdevice d, unsigned *x, int *y) DO(*x = *y = 0)
CUresult cuDevicePrimaryCtxRetain(CUcontext *x, CUdevice d) DO(*x = CONTEXT(d))
CUresult cuCtxSetCurrent(CUcontext c) DO(device = (size_t)c - 4096)
CUresult cuCtxGetCurrent(CUcontext *x) DO(*x = CONTEXT(device))
CUresult cuCtxGetDevice(CUdevice *x) DO(*x = device)
CUresult cuCtxGetStreamPriorityRange(int *x, int *y) DO(*x = *y = 0)
CUresult cuGetErrorName(CUresult r, const char **x) DO(*x = "stand-in")
CUresult cuGetErrorString(CUresult r, const char **x) DO(*x = "stand-in")

/* Memory */

static size_t fresh(size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void *start = mmap(NULL, bytes + PAGE, PROT_READ | PROT_WRITE, flags, -1, 0);
  return ((size_t)start + PAGE - 1) / PAGE * PAGE;
}

CUresult cuMemAlloc(CUdeviceptr *x, size_t n) DO(*x = fresh(n))
CUresult cuMemHostAlloc(void **x, size_t n, unsigned flags) DO(*x = (void *)fresh(n))
CUresult cuMemAddressReserve(CUdeviceptr *x, size_t n, size_t a, CUdeviceptr at,
                             unsigned long long flags) DO(*x = fresh(n))
CUresult cuMemGetAllocationGranularity(size_t *x, const CUmemAllocationProp *p,
                                       CUmemAllocationGranularity_flags f) DO(*x = PAGE)
CUresult cuMemCreate(CUmemGenericAllocationHandle *x, size_t n, const CUmemAllocationProp *p,
                     unsigned long long flags) DO(*x = (size_t)malloc(1))

CUresult cuPointerGetAttribute(void *x, CUpointer_attribute name, CUdeviceptr at) {
  switch (name) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: DO(*(CUcontext *)x = CONTEXT(device))
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: DO(*(int *)x = device)
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: DO(*(int *)x = CU_MEMORYTYPE_DEVICE)
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

/* Streams */

CUresult cuStreamCreate(CUstream *x, unsigned flags) DO(*x = calloc(1, sizeof(Stream)))
CUresult cuStreamCreateWithPriority(CUstream *x, unsigned f, int p) DO(cuStreamCreate(x, f))
CUresult cuStreamGetCtx(CUstream s, CUcontext *x) DO(*x = CONTEXT(device))
CUresult cuStreamIsCapturing(CUstream s, CUstreamCaptureStatus *x) DO(*x = !!capture_of(s))
CUresult cuStreamBeginCaptureToGraph(CUstream s, CUgraph g, const CUgraphNode *after,
                                     const CUgraphEdgeData *e, size_t n, CUstreamCaptureMode m)
    DO(((Stream *)s)->capture = (Graph *)g)
CUresult cuStreamEndCapture(CUstream s, CUgraph *x)
    DO(*x = (CUgraph)capture_of(s); ((Stream *)s)->capture = NULL)
CUresult cuEventCreate(CUevent *x, unsigned flags) DO(*x = malloc(1))
CUresult cuLaunchHostFunc(CUstream s, CUhostFn f, void *data) DO(f(data))
CUresult cuMemcpyHtoD(CUdeviceptr t, const void *f, size_t n) DO(submit(0, COPYING(t, f, n)))
CUresult cuMemcpyDtoH(void *t, CUdeviceptr f, size_t n) DO(submit(0, COPYING(t, f, n)))
CUresult cuMemcpyHtoDAsync(CUdeviceptr t, const void *f, size_t n, CUstream s)
    DO(submit(s, COPYING(t, f, n)))
CUresult cuMemcpyDtoHAsync(void *t, CUdeviceptr f, size_t n, CUstream s)
    DO(submit(s, COPYING(t, f, n)))
CUresult cuMemcpyDtoDAsync(CUdeviceptr t, CUdeviceptr f, size_t n, CUstream s)
    DO(submit(s, COPYING(t, f, n)))
CUresult cuMemcpyAsync(CUdeviceptr t, CUdeviceptr f, size_t n, CUstream s)
    DO(submit(s, COPYING(t, f, n)))
CUresult cuMemsetD8Async(CUdeviceptr t, unsigned char x, size_t n, CUstream s)
    DO(submit(s, FILLING(t, x, 1, n)))
CUresult cuMemsetD32Async(CUdeviceptr t, unsigned x, size_t n, CUstream s)
    DO(submit(s, FILLING(t, x, 4, n)))
CUresult cuLaunchKernel(CUfunction f, unsigned blocks, unsigned y, unsigned z, unsigned threads,
                        unsigned ty, unsigned tz, unsigned shared, CUstream s, void **given,
                        void **extra) DO(submit(s, launch(f, blocks, threads, given)))

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **given, void **extra) {
  Work work = launch(f, c->gridDimX, c->blockDimX, given);
  for (unsigned k = 0; k < c->numAttrs; k++)
    if (c->attrs[k].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      start_early(&work, c->attrs[k].value.programmaticStreamSerializationAllowed);
  DO(submit(c->hStream, work))
}

/* Modules */

static CUmodule module(const void *image, int is_ptx) {
  Module made = {is_ptx ? strdup(image) : (char *)image, is_ptx, device};
  return memcpy(malloc(sizeof made), &made, sizeof made);
}

CUresult cuModuleLoadDataEx(CUmodule *x, const void *ptx, unsigned n, CUjit_option *names,
                            void **values) DO(*x = module(ptx, 1))
CUresult cuModuleLoadFatBinary(CUmodule *x, const void *image) DO(*x = module(image, 0))
CUresult cuModuleLoadData(CUmodule *x, const void *image) DO(*x = module(image, 0))
CUresult cuFuncGetAttribute(int *x, CUfunction_attribute name, CUfunction f) DO(*x = 0)

CUresult cuModuleGetFunction(CUfunction *x, CUmodule in, const char *name) {
  Function *function = calloc(1, sizeof(Function));
  function->module = (Module *)in;
  *x = (CUfunction)function;
  if (!function->module->is_ptx) return 0;
  char head[256];
  snprintf(head, sizeof head, ".entry %s(", name);
  char *at = strstr(function->module->image, head);
  if (!at) return CUDA_ERROR_NOT_FOUND;
  for (char *end = strchr(at, ')'); (at = strstr(at + 1, ".param ")) && at < end;)
    function->parameters++;
  return 0;
}

/* XLA's constants are symbols in its machine code, which is an ELF file. */
CUresult cuModuleGetGlobal(CUdeviceptr *x, size_t *bytes, CUmodule in, const char *name) {
  char *image = ((Module *)in)->image;
  Elf64_Shdr *sections = (void *)(image + ((Elf64_Ehdr *)image)->e_shoff);
  for (Elf64_Shdr *s = sections; s < sections + ((Elf64_Ehdr *)image)->e_shnum; s++)
    for (size_t at = 0; s->sh_type == SHT_SYMTAB && at < s->sh_size; at += s->sh_entsize) {
      Elf64_Sym *symbol = (void *)(image + s->sh_offset + at);
      if (strcmp(image + sections[s->sh_link].sh_offset + symbol->st_name, name)) continue;
      Elf64_Shdr *home = sections + symbol->st_shndx;
      *x = fresh(*bytes = symbol->st_size);
      if (home->sh_type != SHT_NOBITS)
        memcpy((void *)*x, image + home->sh_offset + symbol->st_value, *bytes);
      return 0;
    }
  return CUDA_ERROR_NOT_FOUND;
}

/* Graphs. XLA adds nodes in an order in which they can run. */

#define ADDING CUgraphNode *x, CUgraph g, const CUgraphNode *after
#define SETTING CUgraphExec e, CUgraphNode node
CUresult cuGraphCreate(CUgraph *x, unsigned flags) DO(*x = calloc(1, sizeof(Graph)))

CUresult cuGraphAddNode(ADDING, const CUgraphEdgeData *edges, size_t n, CUgraphNodeParams *p) {
  Work work = any_node(p);
  for (size_t k = 0; edges && k < n; k++)
    start_early(&work, edges[k].type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC);
  DO(*x = add(g, work))
}

CUresult cuGraphAddKernelNode(ADDING, size_t n, const CUDA_KERNEL_NODE_PARAMS *p)
    DO(*x = add(g, KERNEL(p)))
CUresult cuGraphAddMemcpyNode(ADDING, size_t n, const CUDA_MEMCPY3D *p, CUcontext c)
    DO(*x = add(g, MEMCPY(p)))
CUresult cuGraphAddMemsetNode(ADDING, size_t n, const CUDA_MEMSET_NODE_PARAMS *p, CUcontext c)
    DO(*x = add(g, MEMSET(p)))
CUresult cuGraphAddChildGraphNode(ADDING, size_t n, CUgraph p) DO(*x = add(g, child(p)))
CUresult cuGraphAddEmptyNode(ADDING, size_t n) DO(*x = add(g, (Work){NOTHING}))
CUresult cuGraphExecNodeSetParams(SETTING, CUgraphNodeParams *p) DO(*(Work *)node = any_node(p))
CUresult cuGraphExecKernelNodeSetParams(SETTING, const CUDA_KERNEL_NODE_PARAMS *p)
    DO(*(Work *)node = KERNEL(p))
CUresult cuGraphExecMemcpyNodeSetParams(SETTING, const CUDA_MEMCPY3D *p, CUcontext c)
    DO(*(Work *)node = MEMCPY(p))
CUresult cuGraphExecMemsetNodeSetParams(SETTING, const CUDA_MEMSET_NODE_PARAMS *p, CUcontext c)
    DO(*(Work *)node = MEMSET(p))
CUresult cuGraphExecChildGraphNodeSetParams(SETTING, CUgraph p) DO(*(Work *)node = child(p))
CUresult cuGraphGetNodes(CUgraph g, CUgraphNode *x, size_t *n)
    DO(*n = ((Graph *)g)->count; if (x) memcpy(x, ((Graph *)g)->nodes, *n * sizeof *x))
CUresult cuGraphGetRootNodes(CUgraph g, CUgraphNode *x, size_t *n)
    DO(*n = ((Graph *)g)->count > 0)
CUresult cuGraphInstantiateWithFlags(CUgraphExec *x, CUgraph g, unsigned long long flags)
    DO(*x = (CUgraphExec)g)
CUresult cuGraphLaunch(CUgraphExec e, CUstream s)
    DO(submit(s, (Work){GRAPH, .graph = (Graph *)e}))

/* The other libraries, as far as XLA needs them to start */

int cudaGetDeviceCount(int *x) DO(*x = DEVICES)
int cudaRuntimeGetVersion(int *x) DO(*x = CUDA_VERSION)
int cudaDriverGetVersion(int *x) DO(*x = CUDA_VERSION)
int cudaGetFuncBySymbol(CUfunction *x, void *s) DO(cuModuleGetFunction(x, module(s, 0), ""))
void *__cudaRegisterFatBinary(void *image) { return malloc(64); }
int cudnnGetProperty(int which, int *x) DO(*x = which == 0 ? 9 : 99)
int cublasGetProperty(int which, int *x) DO(*x = which == 0 ? 13 : 1)
const char *nvmlErrorString(int error) { return "stand-in"; }
