// A PReLU with one fixed slope, as a TensorRT 8 plugin. With -DOUT_OF_BOUNDS it writes far past its output.
#include <NvInfer.h>

using namespace nvinfer1;

#ifdef OUT_OF_BOUNDS
constexpr long long kOffset = 1LL << 40;
#else
constexpr long long kOffset = 0;
#endif

__global__ void prelu(float const* x, float* y, long long count)
{
    long long i = blockIdx.x * static_cast<long long>(blockDim.x) + threadIdx.x;
    if (i < count)
        y[i + kOffset] = x[i] > 0 ? x[i] : 0.25f * x[i];
}

struct Prelu : IPluginV2DynamicExt
{
    int enqueue(PluginTensorDesc const* in, PluginTensorDesc const*, void const* const* inputs, void* const* outputs,
        void*, cudaStream_t stream) noexcept override
    {
        long long count = 1;
        for (int axis = 0; axis < in[0].dims.nbDims; ++axis)
            count *= in[0].dims.d[axis];
        prelu<<<(count + 255) / 256, 256, 0, stream>>>(
            static_cast<float const*>(inputs[0]), static_cast<float*>(outputs[0]), count);
        return 0;
    }
    bool supportsFormatCombination(int position, PluginTensorDesc const* tensors, int, int) noexcept override
    {
        return tensors[position].type == DataType::kFLOAT && tensors[position].format == TensorFormat::kLINEAR;
    }
    DimsExprs getOutputDimensions(int, DimsExprs const* inputs, int, IExprBuilder&) noexcept override { return inputs[0]; }
    DataType getOutputDataType(int, DataType const*, int) const noexcept override { return DataType::kFLOAT; }
    void configurePlugin(DynamicPluginTensorDesc const*, int, DynamicPluginTensorDesc const*, int) noexcept override {}
    size_t getWorkspaceSize(PluginTensorDesc const*, int, PluginTensorDesc const*, int) const noexcept override { return 0; }
    IPluginV2DynamicExt* clone() const noexcept override { return new Prelu; }
    char const* getPluginType() const noexcept override { return "FixedPRelu"; }
    char const* getPluginVersion() const noexcept override { return "1"; }
    char const* getPluginNamespace() const noexcept override { return ""; }
    void setPluginNamespace(char const*) noexcept override {}
    int getNbOutputs() const noexcept override { return 1; }
    int initialize() noexcept override { return 0; }
    void terminate() noexcept override {}
    void destroy() noexcept override { delete this; }
    size_t getSerializationSize() const noexcept override { return 1; }
    void serialize(void* buffer) const noexcept override { *static_cast<char*>(buffer) = 0; }
};

struct PreluCreator : IPluginCreator
{
    PluginFieldCollection fields{0, nullptr};
    char const* getPluginName() const noexcept override { return "FixedPRelu"; }
    char const* getPluginVersion() const noexcept override { return "1"; }
    char const* getPluginNamespace() const noexcept override { return ""; }
    void setPluginNamespace(char const*) noexcept override {}
    PluginFieldCollection const* getFieldNames() noexcept override { return &fields; }
    IPluginV2* createPlugin(char const*, PluginFieldCollection const*) noexcept override { return new Prelu; }
    IPluginV2* deserializePlugin(char const*, void const*, size_t) noexcept override { return new Prelu; }
};

REGISTER_TENSORRT_PLUGIN(PreluCreator);
